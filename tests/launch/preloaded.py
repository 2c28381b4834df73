"""`started` and `run_python` as in tests.support, for a Python that has imported torch already.

A server imports torch once, and forks for each command. Unlike a fork of pytest, that process has not seen Lite, takes
signals, and ends through Python's own shutdown. The ranks that it starts are fresh interpreters, as for a user.
"""

import atexit
import ctypes
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import types
from contextlib import contextmanager, suppress
from pathlib import Path

_PRELOADED = ("torch", "torch._dynamo", "torch.distributed.run", "fsspec", "tqdm")


class Process:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, status, output):
        self._status = status
        self._output = output
        self.pid = int(status.readline())
        self.returncode = None

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout):
        if self.returncode is None:
            assert select.select([self._status], [], [], timeout)[0], f"it timed out:\n{self._output.read_text()}"
            self.returncode = int(self._status.readline())
        return self.returncode

    def output(self, timeout=200):
        """Wait for the end, and return stdout and stderr together."""
        from tests.support import without_gloo_greeting  # not in the server, which must not import Lite

        self.wait(timeout)
        return without_gloo_greeting(self._output.read_text())


@contextmanager
def started(*arguments, env=None, cwd=None, namespace=None):
    """A script or `-m module`, in a session of its own. It is killed on the way out."""
    read_end, write_end = os.pipe()
    with tempfile.NamedTemporaryFile() as output, open(read_end, "rb", buffering=0) as status:
        request = {
            "arguments": [str(argument) for argument in arguments],
            "env": os.environ | {"PYTHONUNBUFFERED": "1"} | {name: str(value) for name, value in (env or {}).items()},
            "cwd": str(cwd or os.getcwd()),
            "namespace": namespace,
            "output": output.name,
        }
        socket.send_fds(_server(), [json.dumps(request).encode()], [write_end])
        os.close(write_end)
        process = Process(status, Path(output.name))
        try:
            yield process
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait(60)


def run_python(*arguments, timeout=200, check=True, **options):
    """Run to the end. The result has `returncode`, `stdout` (with stderr) and `ended`, a wall-clock time."""
    with started(*arguments, **options) as process:
        output = process.output(timeout)
    result = subprocess.CompletedProcess(arguments, process.returncode, output)
    result.ended = time.time()
    assert not check or result.returncode == 0, output
    return result


@functools.cache
def _server():
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-u", __file__, str(theirs.fileno())]
        server = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
    atexit.register(server.wait, 60)
    atexit.register(ours.shutdown, socket.SHUT_RDWR)  # this runs first, and ends the server
    return ours


def _serve(connection):
    """Returns only in a forked process, with the request that it is to carry out."""
    while True:
        message, descriptors, _, _ = socket.recv_fds(connection, 1 << 20, 1)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not message:
            os._exit(0)
        if os.fork() == 0:
            connection.close()
            _fork_and_report(descriptors[0])
            return json.loads(message)
        os.close(descriptors[0])


def _fork_and_report(status):
    """The parent stays behind, to tell the test the child's id and later its exit code."""
    child = os.fork()
    if child == 0:
        os.setsid()
        os.close(status)
        return
    os.write(status, f"{child}\n".encode())
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.write(status, f"{code}\n".encode())
    os._exit(0)


def _carry_out(arguments, env, cwd, namespace, output):
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if namespace is not None:
        with open(f"/run/netns/{namespace}") as handle:
            assert ctypes.CDLL(None).setns(handle.fileno(), 0) == 0
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    sys.orig_argv = [sys.executable, *arguments]
    is_module = arguments[0] == "-m"
    sys.argv = arguments[1:] if is_module else arguments
    own_folder = cwd if is_module else os.path.dirname(os.path.abspath(arguments[0]))
    sys.path[:1] = [own_folder, *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    if is_module:
        sys.modules.pop(arguments[1], None)  # or runpy warns that it is imported already
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        return
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = os.path.abspath(arguments[0])
    exec(compile(Path(main.__file__).read_text(), main.__file__, "exec"), vars(main))
    del main.__file__  # as Python does after the last line


if __name__ == "__main__":
    for module in _PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    _carry_out(**_serve(socket.socket(fileno=int(sys.argv[1]))))
