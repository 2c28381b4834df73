"""Several NCCL ranks on one GPU.

NCCL refuses two ranks on one device only if they are on the same host, and NCCL_HOSTID says which host a process is on.
site/sitecustomize.py gives each its own, so NCCL connects them by sockets. That shows hangs and wrong results, but
neither speed nor the use of a wrong device index.
"""

import torch

from lite.runtime.devices import device_count
from lite.startup import resolve

MOST_RANKS = 4
#: Only loopback, and none of the transports or services that take a host to be a machine of its own.
ENVIRONMENT = {
    "LITE_TEST_SHARED_GPU": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
}


def share_the_gpu(monkeypatch):
    """For the jobs that a test starts from now on. Their ranks must be fresh interpreters."""
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(resolve, "choose_devices", lambda kind, wanted: [torch.device(kind, 0)] * device_count(wanted))
