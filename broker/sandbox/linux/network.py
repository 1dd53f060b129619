"""Sets up an episode's network from inside its namespace, before any of the image's code runs there.

It has a loopback of its own. One that may call out also has an interface, whose other end is a descriptor. Nothing is
sent there until the episode calls out, so the worker need only connect it then.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Sequence

from . import kernel

TUN = "/dev/net/tun"
INTERFACE = "eth0"
ADDRESS = "169.254.74.2"
NETMASK = "255.255.255.0"
GATEWAY = "169.254.74.1"
RESOLVER = "169.254.74.3"

_ADD_ROUTE = 0x890B
_SET_FLAGS = 0x8914
_SET_ADDRESS = 0x8916
_SET_NETMASK = 0x891C
_ATTACH_TAP = 0x400454CA
_KEEP_TAP = 0x400454CB
_UP = 0x1
_PLAIN_TAP = 0x1002
_THROUGH_GATEWAY = 0x3
_REJECTED = 0x205


def set_up(barred: Sequence[str] | None) -> list[int]:
    """`barred` are the addresses that it may not call, or None for all. Returns the interface's other end, if any."""
    _tune("ipv4/ip_unprivileged_port_start", 0)
    with socket.socket(type=socket.SOCK_DGRAM) as control:
        _change(control, _SET_FLAGS, "lo", struct.pack("H", _UP))
        return [] if barred is None else [_add_interface(control, barred)]


def resolver_config() -> str:
    """The host's /etc/resolv.conf, with the address that leads to its name server."""
    kept = []
    with contextlib.suppress(FileNotFoundError), open("/etc/resolv.conf", errors="replace") as config:
        kept = [line.rstrip() for line in config if line.startswith(("search", "domain", "options"))]
    return "\n".join([f"nameserver {RESOLVER}", *kept, ""])


def _add_interface(control: socket.socket, barred: Sequence[str]) -> int:
    _tune("ipv6/conf/default/disable_ipv6", 1)  # which would announce itself
    tap = os.open(TUN, os.O_RDWR)
    _change(tap, _ATTACH_TAP, INTERFACE, struct.pack("H", _PLAIN_TAP))
    fcntl.ioctl(tap, _KEEP_TAP, 1)
    # The first packet waits while the kernel asks for the gateway, which it does until pasta is there to answer.
    _tune(f"ipv4/conf/{INTERFACE}/arp_evict_nocarrier", 0)
    _tune(f"ipv4/neigh/{INTERFACE}/retrans_time_ms", 20)
    _tune(f"ipv4/neigh/{INTERFACE}/mcast_solicit", 6000)
    _change(control, _SET_ADDRESS, INTERFACE, _packed(ADDRESS))
    _change(control, _SET_NETMASK, INTERFACE, _packed(NETMASK))
    _change(control, _SET_FLAGS, INTERFACE, struct.pack("H", _UP))
    _add_route(control, _THROUGH_GATEWAY, gateway=GATEWAY)
    for address in barred:
        _add_route(control, _REJECTED, address)
    return tap


def _tune(setting: str, value: int) -> None:
    with contextlib.suppress(FileNotFoundError):  # on an old kernel
        kernel.write(f"/proc/sys/net/{setting}", str(value))


def _change(control: socket.socket | int, request: int, interface: str, value: bytes) -> None:
    fcntl.ioctl(control, request, struct.pack("16s24s", interface.encode(), value))


def _add_route(control: socket.socket, kind: int, target: str = "0.0.0.0", gateway: str = "0.0.0.0") -> None:
    entry = struct.pack("L16s16s16sH62x", 0, _packed(target), _packed(gateway), _packed("0.0.0.0"), kind)
    fcntl.ioctl(control, _ADD_ROUTE, entry)


def _packed(address: str) -> bytes:
    return struct.pack("HH4s", socket.AF_INET, 0, socket.inet_aton(address))
