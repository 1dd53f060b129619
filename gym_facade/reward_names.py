"""The names of the bundle's reward components and scores, for the replies to episodes that were never scored.

NeMo RL cannot join a group in which no reply has components to the other groups, and it logs only the fields of a
group's first reply. So a masked or forfeited reply has the same fields as a scored one. This is knowledge of the
bundle, not of any episode: a facade that has lost it gives the same rewards.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from broker.episodes import MAX_NAME_LENGTH, Verdict

MAX_NAMES = 256
"""Of each sort. A source may invent a name for every episode."""


class RewardNames:
    def __init__(self) -> None:
        self._components: dict[str, None] = {}
        self._scores: dict[str, None] = {}

    @property
    def scores(self) -> Collection[str]:
        return self._scores.keys()

    def learn_from_seed(self, components: Collection[str]) -> None:
        """The broker's list replaces ours, which may date from before a reload."""
        if components:
            self._components.clear()
            _remember(self._components, components)

    def learn_from_verdict(self, verdict: Verdict) -> None:
        _remember(self._components, verdict.components)
        _remember(self._scores, verdict.scores)

    def with_zeros(self, unscored: Verdict) -> Verdict:
        """The verdict with each component at 0: those that the broker named in it, or else those that we have met."""
        return replace(unscored, components=dict.fromkeys(unscored.components or self._components, 0.0))


def _remember(known: dict[str, None], names: Iterable[str]) -> None:
    for name in names:
        if len(known) < MAX_NAMES and len(name) <= MAX_NAME_LENGTH:
            known[name] = None
