"""Whom the facade answers. Gym's client sends no token, so it goes by where a request comes from."""

import socket
from collections.abc import Collection
from urllib.parse import urlsplit

import psutil
from starlette.types import Scope

from broker.console.options import is_loopback
from gym_facade.options import FacadeOptions

_OTHER_HOST = (
    "this facade serves only its own host. To serve others, set `insecure: true` in its block of Gym's config."
)
_FOREIGN_ORIGIN = "this facade serves no page of another site. Send the request without an Origin header."


def allowed_peers(options: FacadeOptions) -> set[str] | None:
    """All of this host's addresses, since any may be the source of a connection to another. None allows everyone."""
    if options.insecure or is_loopback(options.host):
        return None
    addresses = (address for interface in psutil.net_if_addrs().values() for address in interface)
    return {each.address.partition("%")[0] for each in addresses if each.family in (socket.AF_INET, socket.AF_INET6)}


def why_refused(scope: Scope, peers: Collection[str] | None) -> str | None:
    if peers is not None and not (scope["client"] and scope["client"][0] in peers):
        return _OTHER_HOST
    for name, value in scope["headers"]:
        if name == b"origin" and _is_foreign(value):
            return _FOREIGN_ORIGIN
    return None


def _is_foreign(origin: bytes) -> bool:
    """A browser lets any site post to loopback. `Host` is no guide, since a site can point its own name at us."""
    try:
        return not is_loopback(urlsplit(origin.decode()).hostname or "")
    except ValueError:
        return True
