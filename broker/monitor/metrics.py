"""The broker's Prometheus metrics, read off one status at each scrape, so they cost an episode nothing.

The status bounds the labels that users choose: it holds a limited number of jobs and of failure kinds. No metric has
both, and none names a worker, a task or an episode.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from broker.episodes import Health, Kind
from broker.monitor.view import PHASES, STATES, masked_in
from broker.wire import broker_pb2 as pb

_PREFIX = "episode_broker_"
_HEALTHS = [health for health in Health if health is not Health.GONE]

Labels = tuple[str, ...]
Samples = Iterable[tuple[Labels, float]]


def render(status: pb.StatusResponse) -> bytes:
    return generate_latest(_StatusCollector(status))


class _StatusCollector(Collector):
    def __init__(self, status: pb.StatusResponse) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        yield _gauge("draining", "1 while the broker takes no new episodes.", (), [((), status.draining)])
        yield _gauge("journal_failed", "1 once the journal has stopped.", (), [((), bool(status.journal_error))])
        yield from _of_bundles(status)
        strays = _by_kind((), status.strays)
        yield _counter("stray_masked", "Masked episodes that belong to no bundle, by kind.", ("kind",), strays)
        yield from _of_usage("", ("bundle",), [((b.name,), b.usage) for b in status.bundles])
        jobs: list[tuple[Labels, pb.Usage]] = [((b.name, j.name), j.usage) for b in status.bundles for j in b.jobs]
        labels = ("bundle", "job_name")  # Prometheus keeps `job` for the target
        yield from _of_usage("job_", labels, jobs)
        yield _counter("job_masked", "Episodes masked.", labels, ((key, masked_in(usage)) for key, usage in jobs))


def _of_bundles(status: pb.StatusResponse) -> Iterator[Metric]:
    bundles = status.bundles
    label = ("bundle",)
    yield _gauge("capacity", "Slots that the bundle has.", label, (((b.name,), b.capacity) for b in bundles))
    yield _gauge("failing", "1 while episodes cannot start.", label, (((b.name,), bool(b.failing)) for b in bundles))
    failing_tasks = (((b.name,), b.failing_task_count) for b in bundles)
    yield _gauge("failing_tasks", "Tasks whose deploys keep failing.", label, failing_tasks)
    yield _gauge("source_full", "1 while the source is full.", label, (((b.name,), b.source_full) for b in bundles))
    workers = Counter((worker.bundle, worker.health) for worker in status.workers)
    by_health = (((b.name, health), workers[b.name, health]) for b in bundles for health in _HEALTHS)
    yield _gauge("workers", "Workers by health.", (*label, "health"), by_health)
    masked = (sample for b in bundles for sample in _by_kind((b.name,), b.usage))
    yield _counter("masked", "Episodes masked, by kind.", (*label, "kind"), masked)


def _by_kind(key: Labels, usage: pb.Usage) -> Samples:
    """Our own kinds start at 0, or a rate would miss the first failure of each."""
    counts = dict.fromkeys(map(str, Kind), 0) | {each.kind: each.count for each in usage.masked}
    return (((*key, kind), count) for kind, count in counts.items())


def _of_usage(prefix: str, labels: Labels, usages: Sequence[tuple[Labels, pb.Usage]]) -> Iterator[Metric]:
    def each(field: str) -> Samples:
        return ((key, getattr(usage, field)) for key, usage in usages)

    slots = (((*key, state), usage.slots.get(state, 0)) for key, usage in usages for state in STATES)
    seconds = (((*key, phase), usage.seconds.get(phase, 0)) for key, usage in usages for phase in PHASES)
    rewards = ((key, usage.mean_reward * usage.scored) for key, usage in usages)
    yield _gauge(prefix + "slots", "Slots in use, by state.", (*labels, "state"), slots)
    yield _gauge(prefix + "lent_slots", "Episodes whose scoring waits for their group.", labels, each("lent"))
    yield _gauge(prefix + "idle_slots", "Active slots with no call in progress.", labels, each("idle"))
    yield _gauge(prefix + "queued", "Episodes that wait for a slot.", labels, each("queued"))
    yield _gauge(prefix + "oldest_wait_seconds", "The longest wait in the queue.", labels, each("oldest_wait"))
    yield _gauge(prefix + "rewards", "The sum of all rewards, which may fall.", labels, rewards)
    yield _counter(prefix + "scored", "Episodes that ended with a reward.", labels, each("scored"))
    yield _counter(prefix + "calls", "Calls that ended episodes made.", labels, each("calls"))
    yield _counter(prefix + "replays", "Times that ended episodes were deployed again.", labels, each("replays"))
    yield _counter(prefix + "phase_seconds", "Ended episodes' time, by phase.", (*labels, "phase"), seconds)


def _gauge(name: str, meaning: str, labels: Labels, samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(_PREFIX + name, meaning, labels=labels), samples)


def _counter(name: str, meaning: str, labels: Labels, samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(_PREFIX + name, meaning, labels=labels), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    for values, value in samples:
        family.add_metric(values, float(value))
    return family
