"""Dialling a broker: credentials, channel options, and what to say when it goes wrong."""

import math
from dataclasses import dataclass, field

import grpc
import tenacity

from broker.episodes import BrokerError
from broker.wire.stream import MAX_MESSAGE_BYTES, Break

SHARED_OPTIONS: list[tuple[str, int]] = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # A server would otherwise hang up on a caller that pings while it waits for a long answer.
    ("grpc.http2.max_ping_strikes", 0),
    # On a slow link, a probe or a window update waits behind a large frame until the link is taken for dead. So there
    # are no probes, and the window is so wide that TCP alone sets the pace.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", MAX_MESSAGE_BYTES),
]
_DIAL_OPTIONS = [
    *SHARED_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # A new channel must make a new connection, not share one that may be dead.
    ("grpc.use_local_subchannel_pool", 1),
]
_MAX_OPTION = 2**31 - 1
REFUSED = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
# Any other status can come from a connection that broke.
_ANSWERS = (
    *REFUSED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNIMPLEMENTED,
)
RECONNECT_WAIT = tenacity.wait_random_exponential(multiplier=0.02, max=1)


@dataclass(frozen=True)
class Credentials:
    """A token, and PEM data for TLS: the authority to trust, and our own certificate and key for mutual TLS."""

    token: str = field(default="", repr=False)
    ca: bytes | None = None
    cert: bytes | None = None
    key: bytes | None = field(default=None, repr=False)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()


def dial(address: str, credentials: Credentials, *, max_silence: float | None = None) -> grpc.aio.Channel:
    """With `max_silence`, calls fail once the broker has answered no ping for about that many seconds."""
    options = _DIAL_OPTIONS if max_silence is None else _DIAL_OPTIONS + _keepalive(max_silence)
    if credentials.ca is None and credentials.cert is None:
        return grpc.aio.insecure_channel(address, options)
    tls = grpc.ssl_channel_credentials(credentials.ca, credentials.key, credentials.cert)
    return grpc.aio.secure_channel(address, tls, options)


def _keepalive(max_silence: float) -> list[tuple[str, int]]:
    """Half of the time passes between pings, and half is for the answer."""
    half_ms = math.ceil(min(max_silence * 1000 / 2, _MAX_OPTION))
    return [
        ("grpc.keepalive_time_ms", half_ms),
        ("grpc.keepalive_timeout_ms", half_ms),
        ("grpc.http2.ping_timeout_ms", half_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


class BrokerAbsent(BrokerError):
    """No broker answered. One may yet start."""


def explain(address: str, broken: Break) -> BrokerError:
    if broken.code not in _ANSWERS:
        said = broken.reason.lower()
        if "refused" not in said and any(word in said for word in ("ssl", "tls", "handshake", "socket closed")):
            return BrokerAbsent(f"no broker answers at {address}, or its TLS settings differ. Check --tls-ca.")
        return BrokerAbsent(f"no broker answers at {address}. Start one with `episode-broker serve`, or pass --broker.")
    return BrokerError(f"the broker at {address} refused: {broken.reason}" if broken.code in REFUSED else broken.reason)
