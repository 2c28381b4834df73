"""Tells a rank that another is gone. NCCL would wait for it until `timeout`.

Each rank keeps an idle connection to rank 0. The kernel closes it when a process ends, and answers keep-alive probes
however busy the process is, so a slow rank is never taken for a lost one.
"""

import selectors
import socket
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from lite.runtime.launch.network import open_listener
from lite.runtime.launch.placement import Placement

#: A machine counts as lost when it has not answered for 10 + 4 * 5 seconds.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
_CONNECT_SECONDS = 5
_LONGEST_MESSAGE = 1024


class Lifelines:
    """All ranks make one together.

    Args:
        store: The job's.
        place: This rank's.
        notices_silence: Whether a machine that stops answering counts as lost. Otherwise the link may come back.
        on_loss: Called from a thread, with the name of the first rank that is gone.
    """

    def __init__(
        self, store: dist.Store, place: Placement, notices_silence: bool, on_loss: Callable[[str], None]
    ) -> None:
        self._notices_silence = notices_silence
        self._on_loss = on_loss
        self._selector = selectors.DefaultSelector()
        self._closing = threading.Event()
        self._handled_loss = threading.Event()
        #: Who is at the other end of each connection.
        self._names: dict[socket.socket, str] = {}
        self._listener: socket.socket | None = None
        if place.cluster.global_rank == 0:
            self._listen(store, place.own_address())
        else:
            self._connect(store, place.cluster.global_rank)
        threading.Thread(target=self._watch, name="lite-lifelines", daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def cut(self, seconds: float) -> None:
        """For a failing rank other than 0: count as gone from now on, and wait until rank 0 has handled that."""
        for connection in self._names:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
                self._handled_loss.wait(seconds)

    def _listen(self, store: dist.Store, address: str) -> None:
        self._listener = open_listener(address, 0)
        self._selector.register(self._listener, selectors.EVENT_READ, self._listener)
        self._greeting = uuid.uuid4().hex  # whatever else connects and leaves, such as a port scan, is no loss
        store.set("lifelines", f"{address} {self._listener.getsockname()[1]} {self._greeting}")

    def _connect(self, store: dist.Store, rank: int) -> None:
        address, port, self._greeting = store.get("lifelines").decode().split()
        with suppress(OSError):  # behind a firewall the job still runs, and `timeout` still holds
            connection = socket.create_connection((address, int(port)), _CONNECT_SECONDS)
            connection.sendall(f"{self._greeting}Rank {rank} on {socket.gethostname()}".encode())
            self._add(connection)
            self._names[connection] = "Rank 0"

    def _add(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._selector.register(connection, selectors.EVENT_READ, connection)
        if self._notices_silence:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEP_ALIVE.items():
                if hasattr(socket, name):  # macOS lacks the first
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def _watch(self) -> None:
        lost = self._await_loss()
        if lost is not None:
            self._on_loss(lost)
            if self._listener is not None:
                for connection in self._names:
                    with suppress(OSError):
                        connection.send(lost.encode())
        self._handled_loss.set()
        self._closing.wait()
        for key in self._selector.get_map().values():
            key.data.close()
        self._selector.close()

    def _await_loss(self) -> str | None:
        while not self._closing.is_set():
            for key, _ in self._selector.select(timeout=1):
                lost = self._read(key.data)
                if lost is not None:
                    return lost
        return None

    def _read(self, connection: socket.socket) -> str | None:
        """Handle what has arrived. Return the name of a lost rank, if that is what it means."""
        if connection is self._listener:
            with suppress(OSError):
                self._add(connection.accept()[0])
            return None
        try:
            message = connection.recv(_LONGEST_MESSAGE).decode(errors="replace")
        except OSError:
            message = ""
        if connection in self._names:
            return message or self._names[connection]  # rank 0 passes on whom it has lost
        if message.startswith(self._greeting):
            self._names[connection] = message.removeprefix(self._greeting)
        else:
            self._selector.unregister(connection)
            connection.close()
        return None
