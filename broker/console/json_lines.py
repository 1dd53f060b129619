"""A file with a JSON object on each line, as people save it. It may take gigabytes, so it is read line by line."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from broker.episodes import MAX_BODY_BYTES, MIB, BrokerError
from broker.parsing import exact_json

MAX_LINE_BYTES = 4 * MAX_BODY_BYTES
"""Gym adds its own records to a verify reply."""


def read_objects(path: Path, what: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each, with where it stands."""
    return ((where, object_in(line, where)) for where, line in read_lines(path, what) if line.strip())


def read_lines(path: Path, what: str) -> Iterator[tuple[str, str]]:
    try:
        yield from lines_in(path.open("rb"), str(path))
    except OSError as error:
        raise BrokerError(f"cannot read {what} {path}: {error.strerror}. Check the path.") from None


def lines_in(stream: BinaryIO, name: str) -> Iterator[tuple[str, str]]:
    """Each, blank ones too, with where it stands. The stream is closed at the end."""
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES + 1), ""), 1):
            where = f"{name}:{number}"
            if len(line) > MAX_LINE_BYTES:
                limit = MAX_LINE_BYTES // MIB
                raise BrokerError(f"{where} is over the limit of {limit} MiB. Write one object on each line.")
            yield where, line


def object_in(line: str, where: str) -> dict[str, Any]:
    try:
        _, strict = exact_json.read_leniently(line.rstrip("\n").encode())
        found = exact_json.loads(strict)  # a source is given long integers whole
    except UnicodeEncodeError:
        raise BrokerError(f"{where} is not UTF-8, or is cut short. Save the file whole, as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise BrokerError(f"{where} is not JSON: {cause}. Write one object on each line.") from None
    if not isinstance(found, dict):
        raise BrokerError(f"{where} is not a JSON object. Write one object on each line.")
    return found
