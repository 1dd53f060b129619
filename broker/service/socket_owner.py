"""Which user has the other end of a loopback connection, as Linux's sock_diag(7) tells it.

The kernel finds a socket by both its ends, so the cost does not grow with their number. When in doubt, it is nobody's.
"""

import socket
import struct
from ipaddress import ip_address
from pathlib import Path

from broker.wire.caller import Endpoint

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_LISTEN = 10
_ANY_COOKIE = b"\xff" * 8

_HEADER = struct.Struct("=IHH 8x")
"""nlmsghdr: length, type and flags."""
_REQUEST = struct.Struct("!BB6x HH 16s16s 4x 8s")
"""inet_diag_req_v2: family, protocol, both ports, both addresses and a cookie."""
_ANSWER = struct.Struct("=xB 62x II")
"""inet_diag_msg: state, user and inode."""
_MAX_REPLY_BYTES = 8192
_NUMBER_OF_UIDS = 2**32 - 1


def owner_of(peer: Endpoint, listener: Endpoint) -> int | None:
    """The id of the user whose socket at `peer` is connected to `listener`, or None if that cannot be known."""
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_question(peer, listener))
            reply = kernel.recv(_MAX_REPLY_BYTES, socket.MSG_DONTWAIT)
        _, kind, _ = _HEADER.unpack_from(reply)
        if kind != _SOCK_DIAG_BY_FAMILY:
            return None
        state, user, inode = _ANSWER.unpack_from(reply, _HEADER.size)
        # A socket that was closed has no inode, and passes for root's. For one that is gone, a listener may answer.
        if not inode or state == _TCP_LISTEN or _stands_for_many(user):
            return None
        return int(user)
    except (OSError, AttributeError):  # only Linux has AF_NETLINK
        return None


def _question(peer: Endpoint, listener: Endpoint) -> bytes:
    peer_host, peer_port = peer
    listener_host, listener_port = listener
    source = ip_address(peer_host)
    family, localhost = (socket.AF_INET, "127.0.0.1") if source.version == 4 else (socket.AF_INET6, "::1")
    target = ip_address(localhost if listener_host.lower() == "localhost" else listener_host)
    request = _REQUEST.pack(
        family, socket.IPPROTO_TCP, peer_port, listener_port, source.packed, target.packed, _ANY_COOKIE
    )
    return _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + request


def _stands_for_many(user: int) -> bool:
    """In a user namespace, all the users that it does not map have one id."""
    if user != int(Path("/proc/sys/kernel/overflowuid").read_text()):
        return False
    range_lengths = Path("/proc/self/uid_map").read_text().split()[2::3]
    return sum(map(int, range_lengths)) < _NUMBER_OF_UIDS
