"""Keeps loopback traffic away from a proxy. Most HTTP clients, AgentEnv's among them, would send it there."""

import os

_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy")
_GRPC_EXEMPT = "no_grpc_proxy"
# Some clients understand a range, and the others only single addresses.
_LOOPBACK = ("localhost", "127.0.0.1", "127.0.0.0/8", "::1", "0.0.0.0")


def exempt_loopback() -> None:
    """For this process and all that it starts. Other hosts keep the proxy, and the exemptions that they have."""
    if not any(value for name, value in os.environ.items() if name.lower() in _PROXIES):
        return
    # Clients differ in which of the two spellings they read.
    lower = os.environ.get("no_proxy", "")
    upper = os.environ.get("NO_PROXY", "")
    os.environ.update(no_proxy=_with_loopback(lower or upper), NO_PROXY=_with_loopback(upper or lower))
    if _GRPC_EXEMPT in os.environ:  # gRPC then reads no other
        os.environ[_GRPC_EXEMPT] = _with_loopback(os.environ[_GRPC_EXEMPT])


def _with_loopback(exempt: str) -> str:
    if exempt.strip() == "*":  # it means every host only when it stands alone
        return exempt
    hosts = [host.strip() for host in exempt.split(",") if host.strip()]
    return ",".join(dict.fromkeys([*hosts, *_LOOPBACK]))
