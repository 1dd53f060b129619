"""Where an episode's time goes."""

from enum import IntEnum


class Phase(IntEnum):
    QUEUE = 0
    DEPLOY = 1
    TOOLS = 2
    SCORING = 3
    MODEL = 4


def by_phase(seconds: list[float]) -> dict[str, float]:
    return {phase.name.lower(): seconds[phase] for phase in Phase}


def no_time() -> list[float]:
    return [0.0] * len(Phase)


class Stopwatch:
    __slots__ = ("_phase", "_since", "_spent")

    def __init__(self, now: float) -> None:
        self._phase = Phase.QUEUE
        self._since = now
        self._spent = no_time()

    def switch(self, phase: Phase, now: float) -> None:
        self._spent[self._phase] += now - self._since
        self._phase = phase
        self._since = now

    def read(self, now: float) -> list[float]:
        """Seconds so far, by phase."""
        spent = self._spent.copy()
        spent[self._phase] += now - self._since
        return spent
