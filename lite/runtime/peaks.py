"""How many floating-point operations a device can do per second at best."""

import re

import torch

from lite.precision import compute_dtype
from lite.runtime.job import Job

#: Teraflops in half precision, TF32 and float32, for dense matrices. The makers' headline figures are for sparse ones,
#: and twice as high. By the words in the device's name. The first match counts.
_PEAKS = {
    "H200 NVL": (835, 418, 60),
    "H200": (989, 495, 67),
    "H100 NVL": (835, 418, 60),
    "H100 PCIe": (756, 378, 51),
    "H100": (989, 495, 67),
    "A100": (312, 156, 19.5),
    "A40": (149.7, 74.8, 37.4),
    "L40S": (362, 183, 91.6),
    "L40": (181, 90.5, 90.5),
    "L4": (121, 60, 30.3),
    "T4": (65, 8.1, 8.1),
    "V100 PCIE": (112, 14, 14),
    "V100": (125, 15.7, 15.7),
}


def peak_flops(job: Job) -> float | None:
    """For this rank's device in the job's precision. None where it is not known."""
    if job.device.type != "cuda":
        return None
    return peak_by_name(torch.cuda.get_device_name(job.device), compute_dtype(job.precision))


def peak_by_name(device_name: str, dtype: torch.dtype) -> float | None:
    words = set(re.findall(r"\w+", device_name))
    peaks = next((peaks for name, peaks in _PEAKS.items() if words.issuperset(name.split())), None)
    if peaks is None or "MIG" in words or dtype == torch.float64:
        return None
    half, tf32, float32 = peaks
    if dtype != torch.float32:
        return half * 1e12
    return (tf32 if torch.backends.cuda.matmul.fp32_precision == "tf32" else float32) * 1e12
