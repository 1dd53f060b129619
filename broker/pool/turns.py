"""Whose turn it is while several versions of a bundle have a queue.

They are served as one queue would be: jobs by their share of the bundle's slots, and a job's oldest seed first.
"""

from collections.abc import Iterable

from broker.pool.queue import Job, Lane, choose
from broker.pool.state import Bundle, Family


def next_in(family: Family, ready: Iterable[Bundle]) -> tuple[Bundle, Lane]:
    """`ready` are the versions that have both a queue and a worker with room."""
    queues = [(bundle, lane) for bundle in ready for lane in bundle.queue.contenders()]
    oldest: dict[Job, tuple[Bundle, Lane]] = {}
    for bundle, lane in sorted(queues, key=lambda queue: queue[1].first_rank()):
        oldest.setdefault(lane.job, (bundle, lane))
    family.lanes = {job: family.lanes.get(job) or Lane(job) for job in oldest}
    for job, whole in family.lanes.items():
        whole.held = sum(each.lanes[job.name].held for each in family.versions if job.name in each.lanes)
    chosen = choose(list(family.lanes.values()))
    chosen.served = True
    return oldest[chosen.job]
