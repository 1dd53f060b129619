"""What each task's rewards have been, by a rollouts file or by a broker's journal. Masks count for nothing."""

import asyncio
import contextlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from broker.client.options import DialOptions
from broker.console.options import split_address
from broker.curation.rollouts import Played, read_rollouts
from broker.episodes import Task
from broker.journal.damage import read_as_it_is
from broker.journal.file import FILE_NAME
from broker.journal.tasks import list_tasks
from broker.rewards import are_same, mean_of, spread_of
from broker.wire import broker_pb2 as pb

_EVERY_FORM = pb.ListTasksRequest(by_digest=True)


class Rewards(NamedTuple):
    scored: int = 0
    mean: float = 0.0
    differ: bool = False


Evidence = dict[Played, Rewards]


def read_evidence(origin: str, dial: DialOptions, runner: asyncio.Runner) -> Evidence:
    """`origin` is a rollouts file, a journal or its folder, or the address of a running broker."""
    path = Path(os.path.expanduser(origin))
    if path.name == FILE_NAME or os.path.isdir(path):
        with read_as_it_is(path if os.path.isdir(path) else path.parent) as store:
            return dict(_in_journal(list_tasks(store, _EVERY_FORM)))
    if _is_address(origin) and not os.path.exists(path):
        return dict(_in_journal(runner.run(_ask(dial.model_copy(update={"broker": origin})))))
    return dict(_in_file(path))


def _is_address(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(split_address(text))
    return False


async def _ask(dial: DialOptions) -> list[pb.ListTasksResponse]:
    return [page async for page in dial.admin().list_tasks(_EVERY_FORM)]


def _in_journal(pages: Iterable[pb.ListTasksResponse]) -> Iterator[tuple[Played, Rewards]]:
    for page in pages:
        for each in page.results:
            if each.scored:
                rewards = Rewards(each.scored, each.mean, each.spread > 0)
                yield Played(each.bundle, each.split, each.task, each.digest), rewards


def _in_file(path: Path) -> Iterator[tuple[Played, Rewards]]:
    found: dict[Played, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for rollout in read_rollouts(path):
        if rollout.reward is not None:
            found[rollout.played][rollout.version].append(rollout.reward)
    for played, by_version in found.items():
        rewards = [reward for each in by_version.values() for reward in each]
        yield played, Rewards(len(rewards), mean_of(rewards), spread_of(by_version.values()) > 0)


class BundlesEvidence:
    """One bundle's part. A digest finds a task in any split, and shuts out its form from before an edit."""

    def __init__(self, evidence: Evidence, names: Collection[str], others_names: Collection[str]) -> None:
        """If no record has one of its names, it was played under another. That takes digests, or a single name."""
        own = [played for played in evidence if played.server in names]
        if not own:
            is_plain = len({played.server for played in evidence}) == 1
            own = [played for played in evidence if played.server not in others_names and (played.digest or is_plain)]
        self._found: dict[tuple[str, str, str], list[Rewards]] = defaultdict(list)
        for played in own:
            self._found["" if played.digest else played.split, played.task, played.digest].append(evidence[played])

    def of(self, task: Task) -> Rewards:
        name = task.task_id or task.place
        keys = {("", name, task.digest), (task.split, name, ""), ("", name, "")}  # a seed's row has only its id
        return _together([rewards for key in sorted(keys) for rewards in self._found.get(key, ())])


def _together(parts: Sequence[Rewards]) -> Rewards:
    scored = sum(part.scored for part in parts)
    mean = sum(part.mean * (part.scored / scored) for part in parts)
    return Rewards(scored, mean, any(part.differ or not are_same(part.mean, parts[0].mean) for part in parts))
