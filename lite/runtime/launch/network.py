"""This machine's addresses. A job listens on the one at which its other machines reach this one, and on no other."""

import fcntl
import ipaddress
import os
import socket
import struct
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lite.errors import MisconfigurationException
from lite.runtime.cluster import LOOPBACK, LOOPBACK_INTERFACE, Cluster

_GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR
_ADDRESS_IN_ANSWER = slice(20, 24)


def listen(cluster: Cluster) -> tuple[Cluster, socket.socket | None]:
    """Bind the store's socket, if it belongs on this machine. The cluster comes back with its address and port."""
    if cluster.node_rank != 0:
        return cluster, None
    address = LOOPBACK if cluster.needs_no_network else listening_address(cluster.address)
    try:
        listener = open_listener(address, cluster.port)
    except OSError as error:
        raise MisconfigurationException(
            f"Cannot listen on port {cluster.port} of {address}: {error.strerror}. "
            "Set MASTER_PORT, or `--main-port` of `lite run`, to a free port on all machines."
        ) from None
    return replace(cluster, address=address, port=listener.getsockname()[1]), listener


def open_listener(address: str, port: int) -> socket.socket:
    return socket.create_server((address, port), family=_family(address), backlog=socket.SOMAXCONN)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def route_to_host(name: str) -> str:
    """Where to connect to the machine that listens as `name`, which may be this one."""
    return listening_address(name) if own_addresses(name) else name


def own_addresses(name: str) -> list[str]:
    """Those of this machine's addresses that `name` resolves to, IPv4 first."""
    addresses = []
    with suppress(OSError):  # an unknown name
        for *_, (address, *_) in sorted(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)):
            with suppress(OSError), socket.socket(_family(str(address))) as probe:
                probe.bind((address, 0))  # only a machine's own addresses can be bound
                addresses.append(str(address))
    return addresses


def listening_address(name: str) -> str:
    """This machine's address, for a job whose other machines know it as `name`."""
    for address in own_addresses(name):
        # On the machine itself, its name often resolves to loopback.
        is_meant = not is_loopback(address) or name in (address, "localhost")
        if is_meant and not ipaddress.ip_address(address).is_unspecified:
            return address
    return _network_address(name)


def _network_address(name: str) -> str:
    """For a `name` that does not tell: that of the interface which gloo is to use, the only one, or the default one."""
    addresses = {interface: address for interface, address in _interfaces().items() if not is_loopback(address)}
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if not addresses or chosen == LOOPBACK_INTERFACE:
        return LOOPBACK
    for interface in (chosen, *(addresses if len(addresses) == 1 else _default_interfaces())):
        if interface in addresses:
            return addresses[interface]
    raise MisconfigurationException(
        f"On rank 0's machine, the job's address {name!r} is none of its network addresses {addresses}, so Lite cannot "
        "tell where to listen. Set MASTER_ADDR, or `--main-address` of `lite run`, to the one that the others reach."
    )


def address_towards(remote_address: str) -> str | None:
    """This machine's address on the route to another."""
    with suppress(OSError), socket.socket(_family(remote_address), socket.SOCK_DGRAM) as probe:
        probe.connect((remote_address, 1))  # this only looks up the route
        return str(probe.getsockname()[0])
    return None


def interface_of(address: str) -> str | None:
    if is_loopback(address):
        return LOOPBACK_INTERFACE
    return next((interface for interface, own in _interfaces().items() if own == address), None)


def _interfaces() -> dict[str, str]:
    """The IPv4 address of each interface that has one."""
    addresses = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
                addresses[name] = socket.inet_ntoa(answer[_ADDRESS_IN_ANSWER])
    return addresses


def _default_interfaces() -> list[str]:
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
    return [interface for interface, destination, *_ in routes if destination == "00000000"]


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
