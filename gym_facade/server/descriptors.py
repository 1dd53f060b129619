"""How a process of the facade shares out its file descriptors. Every HTTP connection takes one.

If rollouts that wait for a slot held them all, those in play could not step, and no slot would ever come free. Under a
limit of 1,024 there is room for about 950 connections:

    475    may wait for a slot and be Gym's. Further ones are hung up on, and Gym sends them again.
    831    may wait for a slot at all. A caller that does not resend cannot be put off, so its episode is masked.
    950    are accepted. Further ones stay in the kernel's queue: see `listener`.
"""

import functools
from dataclasses import dataclass

import psutil

from broker.console.process import raise_descriptor_limit

_SPARE = 56
"""For the link to the broker, which must be able to dial again, and for imports and metrics."""
_MIN_CONNECTIONS = 8
_MAX_CONNECTIONS = 1 << 24
"""Where there is no limit, so that the shares still fit the wire's integers."""


@dataclass(frozen=True)
class Descriptors:
    limit: int
    connections: int

    @property
    def max_held(self) -> int:
        return self.connections // 2

    @property
    def max_waiting(self) -> int:
        return self.connections * 7 // 8

    @property
    def shortage(self) -> str:
        """For the log, once there are more than `max_held` connections."""
        return (
            f"this process may open only {self.limit} file descriptors, and connections hold half of them. To keep "
            f"enough for episodes in play, it hangs up on Gym's requests past {self.max_held} that wait for a slot, "
            f"which Gym resends, and masks other clients' past {self.max_waiting}. Raise the hard limit (ulimit -Hn, "
            "or LimitNOFILE) to over twice the rollouts of a batch, or add processes (--workers, or num_workers in "
            "Gym's config)."
        )


@functools.cache
def our_descriptors() -> Descriptors:
    """As of the first call, which must come before any connection."""
    limit = raise_descriptor_limit()
    unused = limit - psutil.Process().num_fds()
    return Descriptors(limit, min(_MAX_CONNECTIONS, max(_MIN_CONNECTIONS, unused - _SPARE)))
