"""Chooses the rollouts to learn from by example. Their chats wait in a file, and not in memory."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import IO, NamedTuple

from broker.curation.chat import Unfit, chat_of
from broker.curation.rollouts import Rollout
from broker.parsing import exact_json
from broker.rewards import are_same
from broker.rows.row import Row


class Example(NamedTuple):
    offset: int
    reward: float
    task: Hashable
    split: str


class Selection:
    def __init__(self, rollouts: Iterable[Rollout], min_reward: float, best: int | None, spool: IO[bytes]) -> None:
        self.left_out = Counter[str]()
        """By cause."""
        self._spool = spool
        self._min_reward = min_reward
        self._distinct: dict[bytes, Example] = {}
        for rollout in rollouts:
            try:
                self._add(rollout)
            except Unfit as cause:
                self.left_out[str(cause)] += 1
        self.examples = sorted(self._best(best) if best else self._distinct.values())
        """In the order of the rollouts."""

    def lines(self) -> Iterator[bytes]:
        for example in self.examples:
            self._spool.seek(example.offset)
            yield self._spool.readline()

    def _add(self, rollout: Rollout) -> None:
        reward = rollout.reward
        if reward is None:
            raise Unfit("masked")
        if reward < self._min_reward and not are_same(reward, self._min_reward):
            raise Unfit(f"below {self._min_reward:g}")
        try:
            line = exact_json.dumps(chat_of(rollout.fields)) + b"\n"
        except ValueError:
            raise Unfit("nested too deeply") from None
        key = hashlib.blake2b(line, digest_size=16).digest()
        if earlier := self._distinct.get(key):
            self._distinct[key] = earlier._replace(reward=max(earlier.reward, reward))
            raise Unfit("repeated")
        played = rollout.played
        task = played if played.task else (played.server, hash(Row(rollout.fields).group(or_prompt=True)))
        self._distinct[key] = Example(self._spool.tell(), reward, task, played.split)
        self._spool.write(line)

    def _best(self, most: int) -> Iterator[Example]:
        taken = Counter[Hashable]()
        for example in sorted(self._distinct.values(), key=lambda example: -example.reward):
            taken[example.task] += 1
            if taken[example.task] <= most:
                yield example
            else:
                self.left_out[f"past their task's best {most}"] += 1
