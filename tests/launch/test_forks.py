import ctypes
import os
import threading
from pathlib import Path

import numpy as np

from lite.adapters.gloo import WORKER_NAME
from tests.support import on_ranks


def test_a_fork_waits_for_a_gloo_worker_that_is_still_running():
    def run(lite):
        lite.barrier()
        assert f"{WORKER_NAME}\n" in {path.read_text() for path in Path("/proc/self/task").glob("*/comm")}
        memory = np.zeros(32 << 20, np.uint8)

        def work_outside_python():
            Path("/proc/thread-self/comm").write_text(WORKER_NAME)
            ctypes.memset(memory.ctypes.data, 1, memory.nbytes)

        worker = threading.Thread(target=work_outside_python)
        worker.start()
        while not memory[:: 1 << 20].any():
            os.sched_yield()
        child = os.fork()
        if child == 0:
            os._exit(0 if memory.all() else 1)
        worker.join()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert on_ranks(run) == [0, 0]
