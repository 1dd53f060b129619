"""The rollouts file. As with Gym, masked rollouts go in a file beside it, so that the next run plays them again.

Each line is written whole as its rollout ends, so whatever stops the run loses none.
"""

import contextlib
import fcntl
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from broker.console.json_lines import MAX_LINE_BYTES, read_objects
from broker.episodes import BrokerError
from broker.evaluation.problems import ROLLOUT_INDEX, TASK_INDEX, Problem
from broker.parsing import exact_json
from broker.parsing.values import as_finite
from broker.rows.row import Fields

_ANOTHER = "Give another --out"
_STEP_BACK = 65536
_OPENING = b'{"agent_ref":'
"""Of each of our lines."""


class Record:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.failures = path.with_name(f"{path.stem}_failures.jsonl")
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise BrokerError(f"another run is writing {path}. {_ANOTHER}.") from None
        except OSError:  # its disk has no locks
            pass

    def earlier(self, problems: Sequence[Problem], model: str, version: str) -> Iterator[Fields]:
        """Those of its rollouts that are of these problems. Raises `BrokerError` if it is another run's."""
        unended = _unended_line(self._file)
        if unended and _is_part_of_ours(unended):  # as a full disk or a kill may leave it
            self._file.truncate(self._file.tell() - len(unended))
            unended = b""
        for where, line in read_objects(self.path, "the rollouts"):
            match line:
                case {"response": {"model": played_by}, "reward": reward} if as_finite(reward) is not None:
                    indices = line.get(TASK_INDEX), line.get(ROLLOUT_INDEX)
                case _:
                    indices = None, None
            if not all(type(index) is int and index >= 0 for index in indices):
                raise BrokerError(f"{where} is not a rollout. {_ANOTHER}.")
            if played_by != model:
                raise BrokerError(f'{where} was played by the model "{played_by}". {_ANOTHER}.')
            if line.get("broker_version") != version:
                raise BrokerError(
                    f"{where} was played on another version of the source, or with other settings. {_ANOTHER}."
                )
            if line[TASK_INDEX] < len(problems) and not line.get("mask_sample"):
                if any(line.get(name) != value for name, value in problems[line[TASK_INDEX]].fields.items()):
                    raise BrokerError(f"{where} is of other tasks than these. {_ANOTHER}.")
                yield line
        if unended:
            self._file.write(b"\n")

    def add(self, line: Fields) -> None:
        path = self.failures if line["mask_sample"] else self.path
        with _writing(path), path.open("ab") as file:
            file.write(exact_json.dumps(line) + b"\n")

    def close(self) -> None:
        self._file.close()


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BrokerError(f"cannot write {path}: {error.strerror}. Correct that, and run this again.") from None


def _unended_line(file: io.FileIO) -> bytes:
    """What follows its last line end."""
    start = file.seek(0, os.SEEK_END)
    pieces = [b""]
    while start and b"\n" not in pieces[-1] and len(pieces) * _STEP_BACK < MAX_LINE_BYTES:
        step = min(start, _STEP_BACK)
        start -= step
        pieces.append(os.pread(file.fileno(), step, start))
    return b"".join(reversed(pieces)).rpartition(b"\n")[2]


def _is_part_of_ours(line: bytes) -> bool:
    try:
        exact_json.loads(line)
    except ValueError:
        return _OPENING.startswith(line[: len(_OPENING)])
    return False
