"""Every Python that a test starts runs this first. conftest.py puts its folder on PYTHONPATH."""

import gc
import os

# Importing torch makes millions of objects that stay. Collecting at the default pace adds a fifth to its time.
gc.set_threshold(50_000)

if "LITE_TEST_SHARED_GPU" in os.environ:  # see tests/shared_gpu.py
    os.environ["NCCL_HOSTID"] = f"process-{os.getpid()}"
