"""The episode that a command line means: by its id, or by its line in one of Gym's rollouts files."""

import codecs
import itertools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from broker.episodes import MAX_BODY_BYTES, MIB, NO_EPISODE, RECEIPT, BrokerError
from broker.wire import broker_pb2 as pb

_PLACE = re.compile(r"(.+):(\d{1,12})")
_MAX_LINE_BYTES = 4 * MAX_BODY_BYTES
"""Gym adds its own records to a verify reply."""


class Wanted(NamedTuple):
    episode: str
    rollout: dict[str, Any]
    """Empty if only the id was given."""

    def difference_from(self, last: pb.Event) -> str:
        """A facade overrules the broker when it could not reach it, or when the model has forfeited its reward."""
        if not self.rollout:
            return ""
        is_masked = bool(self.rollout.get("mask_sample"))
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


def _only_line(stream: BinaryIO) -> bytes:
    lines = list(itertools.islice(filter(bytes.strip, _lines(stream, "standard input")), 2))
    if len(lines) != 1:
        raise BrokerError(f"standard input has {'several lines' if lines else 'no line'}. Give one rollout's.")
    return lines[0]


def _line_of(path: Path, number: int) -> bytes:
    if not number:
        raise BrokerError(f"lines are counted from 1. For the first, give {path}:1.")
    count = 0
    try:
        with path.open("rb") as file:
            for count, line in enumerate(_lines(file, str(path)), 1):
                if count == number:
                    return line
    except OSError as error:
        raise BrokerError(f"cannot read the rollouts {path}: {error.strerror}. Check the path.") from None
    raise BrokerError(f"{path} has no line {number}. It has {count}.")


def _lines(stream: BinaryIO, name: str) -> Iterator[bytes]:
    """One by one, since a rollouts file may take gigabytes."""
    while line := stream.readline(_MAX_LINE_BYTES + 1):
        if len(line) > _MAX_LINE_BYTES:
            raise BrokerError(f"{name} has a line of over {_MAX_LINE_BYTES // MIB} MiB. Give the episode's id instead.")
        yield line.removeprefix(codecs.BOM_UTF8)


def _in_line(line: bytes, where: str) -> Wanted:
    if not line.strip():
        raise BrokerError(f"{where} is blank. Give the line of a rollout.")
    try:
        rollout = json.loads(line.decode())
    except (ValueError, RecursionError) as error:
        raise BrokerError(f"{where} is not JSON in UTF-8: {error}. Give a line of Gym's rollouts file.") from None
    episode = rollout.get(RECEIPT) if isinstance(rollout, dict) else None
    if not isinstance(episode, str):
        raise BrokerError(f"{where} has no {RECEIPT}. Give a line of the rollouts that a facade verified.")
    if episode == NO_EPISODE:
        raise BrokerError(f"{where} was masked without an episode: {rollout.get('failure_reason')}")
    return Wanted(episode, rollout)
