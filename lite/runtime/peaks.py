"""How many floating-point operations a device can do per second at best."""

import re
from typing import NamedTuple

import torch

from lite.precision import compute_dtype
from lite.runtime.job import Job


class _Teraflops(NamedTuple):
    """For dense matrices. The makers' headline figures are for sparse ones, and twice as high."""

    half: float
    tf32: float
    float32: float


#: By the words in the device's name. The first match counts.
_PEAKS = {
    "H200 NVL": _Teraflops(835, 418, 60),
    "H200": _Teraflops(989, 495, 67),
    "H100 NVL": _Teraflops(835, 418, 60),
    "H100 PCIe": _Teraflops(756, 378, 51),
    "H100": _Teraflops(989, 495, 67),
    "A100": _Teraflops(312, 156, 19.5),
    "A40": _Teraflops(149.7, 74.8, 37.4),
    "L40S": _Teraflops(362, 183, 91.6),
    "L40": _Teraflops(181, 90.5, 90.5),
    "L4": _Teraflops(121, 60, 30.3),
    "T4": _Teraflops(65, 8.1, 8.1),
    "V100 PCIE": _Teraflops(112, 14, 14),
    "V100": _Teraflops(125, 15.7, 15.7),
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
    if dtype != torch.float32:
        return peaks.half * 1e12
    uses_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return (peaks.tf32 if uses_tf32 else peaks.float32) * 1e12
