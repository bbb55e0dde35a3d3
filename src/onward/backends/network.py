"""Finding the address and the interface by which the job's other machines reach this one."""

import contextlib
import ctypes
import ipaddress
import os
import socket
import sys
from collections.abc import Callable, Iterator

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"

# All processes call it with a text, and each gets all the texts, in the order of the ranks.
Gather = Callable[[str], list[str]]


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def address_towards(host: str) -> str:
    """This machine's address on its route to `host`, or loopback if there is no such route."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # For datagrams this only chooses a route, and sends nothing.
                return str(probe.getsockname()[0])
    return LOOPBACK


def hostname_is_loopback() -> bool:
    """Whether this machine's name gives no address that another machine could use."""
    return is_loopback(address_towards(socket.gethostname()))


def own_address(master: str, gather: Gather) -> str:
    """The address at which the other processes can reach this one. All of them must call.

    It is loopback if they all are on one machine.
    """
    addresses = gather(local := address_towards(master))
    outside = [address for address in addresses if not is_loopback(address)]
    if len(set(addresses)) == 1 or not outside:
        return LOOPBACK
    # On the master itself, the master's name often resolves to loopback. Debian sets that up.
    return address_towards(outside[0]) if is_loopback(local) else local


def choose_gloo_interface(address: str) -> None:
    """Make gloo listen at `address`, unless the user or the hostname gives it a good one.

    Left to itself, gloo listens on whatever the hostname resolves to. If that is loopback, no other
    machine can connect.
    """
    if os.environ.get(GLOO_INTERFACE) or is_loopback(address) or not hostname_is_loopback():
        return
    _give_gloo(address)


def keep_gloo_on_loopback() -> None:
    """For a group that has no rank on another machine."""
    if not os.environ.get(GLOO_INTERFACE):
        _give_gloo(LOOPBACK)


def _give_gloo(address: str) -> None:
    wanted = ipaddress.ip_address(address).packed
    if name := next((name for name, packed in _interfaces() if packed == wanted), None):
        os.environ[GLOO_INTERFACE] = name


class _InterfaceAddress(ctypes.Structure):
    """The first fields of the C library's `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def _interfaces() -> Iterator[tuple[str, bytes]]:
    """Each IP address of this machine, with its interface. Python's library has no such list."""
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        return
    try:
        pointer = first.value
        while pointer:
            entry = _InterfaceAddress.from_address(pointer)
            if entry.address and (packed := _packed_address(entry.address)):
                yield os.fsdecode(entry.name), packed
            pointer = entry.next
    finally:
        libc.freeifaddrs(first)


def _packed_address(pointer: int) -> bytes | None:
    """The IP address in a `struct sockaddr`, or None if it holds another kind of address."""
    head = ctypes.string_at(pointer, 2)
    # On macOS the first byte is the length of the struct.
    family = int.from_bytes(head, sys.byteorder) if sys.platform == "linux" else head[1]
    if family == socket.AF_INET:
        return ctypes.string_at(pointer + 4, 4)
    return ctypes.string_at(pointer + 8, 16) if family == socket.AF_INET6 else None
