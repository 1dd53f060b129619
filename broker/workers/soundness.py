"""What a source gives, made fit to leave its worker: its catalog, an episode's tools, and a verdict."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from broker.episodes import MAX_OUTPUT_BYTES, MIB, Catalog, EpisodeFailed, Kind, Tool, Verdict
from broker.wire import codec


def sound_catalog(catalog: Catalog) -> Catalog:
    return catalog


def sound_tools(tools: Sequence[Tool], catalog: Catalog) -> tuple[bytes, frozenset[str]]:
    """The tools as JSON, and their names."""
    return _encoded_and_names(_ToolsKey(tools))


class _ToolsKey:
    """A cache key for a sequence of tools, by the tools' identity: a schema cannot be hashed."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.tools = tuple(tools)
        self._ids = tuple(map(id, self.tools))

    def __hash__(self) -> int:
        return hash(self._ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ToolsKey) and self._ids == other._ids


@functools.lru_cache(maxsize=64)
def _encoded_and_names(key: _ToolsKey) -> tuple[bytes, frozenset[str]]:
    encoded = codec.encode_tools(key.tools)
    if len(encoded) > MAX_OUTPUT_BYTES:
        raise EpisodeFailed(Kind.TOO_LARGE, f"the list of tools is over {MAX_OUTPUT_BYTES // MIB} MiB.")
    return encoded, frozenset(tool.name for tool in key.tools)


def sound_verdict(verdict: Verdict, *, must_add_up: bool) -> Verdict:
    """A verdict that a trainer can use: finite throughout, or masked with a reward of 0."""
    scores = {name: score for name, score in verdict.scores.items() if _finite(score)}
    if verdict.failure:
        return replace(verdict, reward=0.0, components={}, scores=scores)
    if not all(map(_finite, (verdict.reward, *verdict.components.values()))):
        return Verdict.masked(
            Kind.SCORING_FAILED, f"the reward or a component is not a finite number: {verdict!r:.200}"
        )
    total = sum(verdict.components.values())
    if must_add_up and verdict.components and not math.isclose(total, verdict.reward, abs_tol=1e-9):
        return Verdict.masked(Kind.SCORING_FAILED, f"the components add up to {total}, not to {verdict.reward}.")
    return verdict if len(scores) == len(verdict.scores) else replace(verdict, scores=scores)


def _finite(value: float) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, OverflowError):
        return False
