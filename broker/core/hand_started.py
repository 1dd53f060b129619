"""How hand-started workers follow their bundle from one version to the next, with no episode lost or kept waiting.

1. A worker is asked to start a *temporary worker* on its host, for each other version that needs workers.
2. When its own version is over, the worker starts again on the current one.
3. Once it is ready there, its temporary worker finishes its episodes and ends.
"""

from broker.core.workers import BundleWorkers, Member
from broker.wire import broker_pb2 as pb

_ASK_AGAIN = 5.0
"""Seconds between requests, so that a temporary worker that has ended is replaced."""


def tend(versions: list[BundleWorkers], current: BundleWorkers, elapsed: float) -> None:
    """`versions` are those of one bundle."""
    wanted = [each for each in versions if each is current or _needs_workers(each)]
    temporary = {
        (version, member.worker.host, member.parent): member
        for version in versions
        for member in version.members.values()
        if member.parent and member.connection and not member.leaving
    }
    for own in versions:
        for member in own.members.values():
            if member.follows and member.worker.usable:
                place = member.worker.host, member.pid
                if relieved := temporary.get((own, *place)):
                    own.retire(relieved.worker.id)
                _ask(member, [each for each in wanted if each is not own and (each, *place) not in temporary], elapsed)


def _needs_workers(version: BundleWorkers) -> bool:
    served = version.served
    return served.on_trial or bool(served.pooled.waiting and not served.table.workers)


def _ask(member: Member, versions: list[BundleWorkers], elapsed: float) -> None:
    assert member.connection
    member.asked = {each: member.asked.get(each, 0) - elapsed for each in versions}
    for version, seconds in member.asked.items():
        if seconds <= 0:
            member.asked[version] = _ASK_AGAIN
            member.connection.send(pb.Command(stand_in=version.served.version_name))
