"""One TLS context for the process.

httpx loads the trusted certificates again for each client, even one that only dials loopback. That takes about 15 ms,
and AgentEnv's steps and a bundle's verifiers make a client for nearly every request.
"""

import functools
import os
import ssl
from typing import Any

import httpx
from httpx._transports import default as transports


def share_context() -> None:
    """From now on, clients that ask for the default trust share a context. Any other still gets its own."""
    transports.create_ssl_context = _context_for  # type: ignore[attr-defined]


def shared_context() -> ssl.SSLContext:
    return _loaded(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


def _context_for(verify: Any = True, cert: Any = None, trust_env: bool = True) -> ssl.SSLContext:
    if verify is True and cert is None and trust_env:
        return shared_context()
    return httpx.create_ssl_context(verify, cert, trust_env)


@functools.cache
def _loaded(*_variables: str | None) -> ssl.SSLContext:
    """One for each value of the variables that httpx reads."""
    return httpx.create_ssl_context()
