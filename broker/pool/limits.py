"""A bundle's settings, as the pool reads them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Limits:
    capacity: float
    slots: int
    """For a worker that neither says how many it has nor follows its host."""
    max_queue: int
    queue_timeout: float
    deploy_timeout: float
    call_timeout: float
    idle_timeout: float
    warm_timeout: float
    max_deploys: int | None = None
    """On one host. None leaves it to each worker."""
    outage_timeout: float = 0.0
    """How long failed deploys are tried again. With 0 they are not."""
    in_groups: bool = False
    """The source has said that its scoring waits for the episode's group."""

    @property
    def group_timeout(self) -> float:
        """For such scoring, which lasts until the group's last episode has had its own wait for a slot."""
        return self.queue_timeout + self.call_timeout
