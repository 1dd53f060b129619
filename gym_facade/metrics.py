"""The facade's Prometheus metrics. Every label's values are fixed here, so no request can add a series."""

import os

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from broker.episodes import Kind

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""The variable that names where a facade's several processes keep their counts."""
ROUTES = ("seed_session", "tool", "verify", "close_session", "aggregate_metrics", "mcp")


class Metrics:
    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        requests = Counter("gym_facade_requests", "Requests answered.", ["route"], registry=registry)
        masked = Counter("gym_facade_masked", "Masked verdicts given.", ["kind"], registry=registry)
        self.requests = {route: requests.labels(route) for route in ROUTES}
        self.hang_ups = Counter("gym_facade_hang_ups", "Requests hung up on, to be resent.", registry=registry)
        self.link_up = Gauge(
            "gym_facade_broker_up", "1 while linked to the broker.", registry=registry, multiprocess_mode="mostrecent"
        )
        self._masked = {str(kind): masked.labels(kind) for kind in (*Kind, "other")}

    def count_masked(self, kind: str) -> None:
        self._masked.get(kind, self._masked["other"]).inc()

    def render(self) -> bytes:
        if SHARED_FOLDER not in os.environ:
            return generate_latest(self._registry)
        together = CollectorRegistry()
        MultiProcessCollector(together)  # type: ignore[no-untyped-call]
        return generate_latest(together)
