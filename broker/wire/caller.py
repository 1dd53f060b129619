"""What the broker knows of whoever sent a request, by gRPC or to its page."""

from dataclasses import dataclass, field

Endpoint = tuple[str, int]
"""A host and a port."""


@dataclass(frozen=True)
class Caller:
    token: str = field(repr=False)
    listener: Endpoint
    """Where the broker listens for such requests."""
    peer: Endpoint | None = None
    """The caller's end of the connection, if that is known and is TCP."""
