"""Frames that may not leave until an entry of the journal is safe."""

from typing import Any, TypeVar

from broker.core.interfaces import Connection, JournalWriter

Frame = TypeVar("Frame")


class Outbox:
    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal
        self._waiting: list[tuple[int, Connection[Any], Any, int]] = []

    def send(self, ticket: int, stream: Connection[Frame], frame: Frame, size: int = 0) -> None:
        """If the stream breaks meanwhile the frame is dropped, and is asked for or repeated on the next one."""
        if ticket <= self._journal.safe:
            stream.send(frame, size)
        else:
            self._waiting.append((ticket, stream, frame, size))
            self._journal.nudge()

    def send_last(self, stream: Connection[Frame], frame: Frame, size: int = 0) -> None:
        """Once every entry so far is safe."""
        self.send(self._journal.latest, stream, frame, size)

    def release(self) -> None:
        waiting = self._waiting
        self._waiting = []
        for parts in waiting:
            self.send(*parts)
