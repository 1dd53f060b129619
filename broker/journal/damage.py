"""A journal that is seen to be damaged is moved to a folder of its own, and reported. It is never mended or removed.

That happens as a broker starts, and the open episodes go on in a new journal if all their events can be read. A large
file's pages are checked after the start. Damage that is seen while the broker runs is noted for the next start.
"""

import contextlib
import logging
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from broker.console.text import printable
from broker.episodes import MIB, BrokerError
from broker.journal.count import COUNT_NAME, read_count
from broker.journal.file import FILE_NAME, LOG_INDEX_NAME, LOG_NAME, Damaged, explained
from broker.journal.store import OpenEpisodes, Store, boundary_of

MAX_BYTES_CHECKED_AT_START = 64 * MIB
_NOTE_NAME = "journal.damage"
_NAMES = (FILE_NAME, LOG_NAME, LOG_INDEX_NAME, COUNT_NAME, _NOTE_NAME)

log = logging.getLogger(__name__)


def take_over(folder: Path) -> OpenEpisodes:
    """Leaves the folder with a journal that can be written, or with none. Until that is known, it only reads."""
    path = folder / FILE_NAME
    note = folder / _NOTE_NAME
    found: OpenEpisodes = {}
    with explained(path):
        if not _was_written(folder):
            note.unlink(missing_ok=True)
            return found
        try:
            if not path.exists():
                raise Damaged(path, "only its write-ahead log is left")
            with contextlib.closing(Store(folder)) as store:
                store.check_count()
                found = store.open_episodes()
                if note.exists():
                    raise Damaged(path, note.read_bytes().decode())
                if not _is_large(path):
                    store.check_pages()
            return found
        except Damaged as damage:
            aside = _move_aside(folder)
            log.error(
                "the journal is damaged: %s. It is kept in %s. "
                "A new one begins, with %d open episodes from it. Any others are masked.",
                damage.cause,
                aside,
                len(found),
            )
            return _begin_with(folder, found)


@contextlib.contextmanager
def read_as_it_is(folder: Path) -> Iterator[Store]:
    """For a command that reads a journal itself. It warns if the last events are gone."""
    with contextlib.closing(Store(folder)) as store:
        try:
            store.check_count()
        except Damaged as damage:
            print(f"warning: {printable(str(damage))}", file=sys.stderr)
        yield store


@contextlib.contextmanager
def check_in_background(folder: Path) -> Iterator[None]:
    """Checks the pages that the start did not, for as long as the block lasts."""
    has_ended = threading.Event()

    def check() -> None:
        try:
            with explained(folder / FILE_NAME), contextlib.closing(Store(folder)) as store:
                if _is_large(store.path):
                    store.check_pages(has_ended.is_set)
        except Damaged as damage:
            note_damage(folder, damage)
        except BrokerError as error:
            if not has_ended.is_set():
                log.warning("the journal was not checked for damage: %s", error)

    with ThreadPoolExecutor(1, "journal-check") as thread:
        checking = thread.submit(check)
        try:
            yield
        finally:
            has_ended.set()
        checking.result()


@contextlib.contextmanager
def noting_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except Damaged as damage:
        note_damage(folder, damage)
        raise


def note_damage(folder: Path, damage: Damaged) -> None:
    with contextlib.suppress(OSError):
        (folder / _NOTE_NAME).touch(mode=0o600)
        (folder / _NOTE_NAME).write_bytes(damage.cause.encode())
    log.error("the journal is damaged: %s. The next start keeps it aside, and begins a new one.", damage.cause)


def _was_written(folder: Path) -> bool:
    """A start on a full disk may have left a file that has never held an event."""
    if not (folder / FILE_NAME).exists():
        return _size_of(folder / LOG_NAME) > 0
    return _size_of(folder / FILE_NAME) > 0 or read_count(folder) != 0


def _is_large(path: Path) -> bool:
    return _size_of(path) > MAX_BYTES_CHECKED_AT_START


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _move_aside(folder: Path) -> Path:
    aside = Path(tempfile.mkdtemp(prefix=time.strftime("damaged-%Y%m%d-%H%M%S-"), dir=folder))
    for name in _NAMES:
        with contextlib.suppress(FileNotFoundError):
            (folder / name).rename(aside / name)
    return aside


def _begin_with(folder: Path, episodes: OpenEpisodes) -> OpenEpisodes:
    values: list[str | int | bytes] = []
    for episode, (_, events) in episodes.items():
        for event in events:
            values += (episode, boundary_of(event), event.SerializeToString())
    with contextlib.closing(Store(folder, writable=True)) as store:
        store.append(values)
        return store.open_episodes()
