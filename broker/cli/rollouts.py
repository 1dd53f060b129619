"""The episode that a command line means: by its id, or by its line in one of Gym's rollouts files."""

import itertools
import re
import sys
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from broker.console.json_lines import lines_in, object_in, read_lines
from broker.episodes import NO_EPISODE, RECEIPT, BrokerError
from broker.rows.row import Row
from broker.wire import broker_pb2 as pb

_PLACE = re.compile(r"(.+):(\d{1,12})")


class Wanted(NamedTuple):
    episode: str
    rollout: dict[str, Any]
    """Empty if only the id was given."""

    def difference_from(self, last: pb.Event) -> str:
        """A facade overrules the broker when it could not reach it, or when the model has forfeited its reward."""
        if not self.rollout:
            return ""
        is_masked = Row(self.rollout).is_masked
        reward = self.rollout.get("reward")
        if last.HasField("ended") and is_masked == last.ended.HasField("failure") and reward == last.ended.reward:
            return ""
        outcome = "masked" if is_masked else f"scored {reward}"
        reason = self.rollout.get("failure_reason")
        return f"But the trainer has it as {outcome}: {reason}" if reason else f"But the trainer has it as {outcome}."


def wanted_by(argument: str) -> Wanted:
    argument = argument.strip()
    if argument == "-":
        return _in_line(_only_line(sys.stdin.buffer), "standard input")
    if place := _PLACE.fullmatch(argument):
        return _in_line(_line_of(Path(place[1]), int(place[2])), argument)
    if re.search(r"[./]", argument):
        raise BrokerError(f'"{argument}" is not an id. For a rollouts file, add the line, as in {argument}:1.')
    return Wanted(argument.lower(), {})


def _only_line(stream: BinaryIO) -> str:
    filled = (line for _, line in lines_in(stream, "standard input") if line.strip())
    lines = list(itertools.islice(filled, 2))
    if len(lines) != 1:
        raise BrokerError(f"standard input has {'several lines' if lines else 'no line'}. Give one rollout's.")
    return lines[0]


def _line_of(path: Path, number: int) -> str:
    if not number:
        raise BrokerError(f"lines are counted from 1. For the first, give {path}:1.")
    count = 0
    for count, (_, line) in enumerate(read_lines(path, "the rollouts"), 1):
        if count == number:
            return line
    raise BrokerError(f"{path} has no line {number}. It has {count}.")


def _in_line(line: str, where: str) -> Wanted:
    if not line.strip():
        raise BrokerError(f"{where} is blank. Give the line of a rollout.")
    rollout = object_in(line, where)
    episode = rollout.get(RECEIPT)
    if not isinstance(episode, str):
        raise BrokerError(f"{where} has no {RECEIPT}. Give a line of the rollouts that a facade verified.")
    if episode == NO_EPISODE:
        raise BrokerError(f"{where} was masked without an episode: {rollout.get('failure_reason')}")
    return Wanted(episode, rollout)
