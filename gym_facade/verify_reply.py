"""The verify reply: the request as it came, with the verdict added.

Token ids and logprobs make up nearly all of it, so where no field clashes they are copied as bytes.

Trainers log only top-level numbers, so each score is one as well. A score never takes the place of another field:
where its name is the request's, the verdict's or Gym's, it is called `scores/NAME`.
"""

from collections.abc import Collection, Mapping

from broker.episodes import Verdict
from broker.parsing import exact_json
from broker.rows.row import PARAMS, Fields
from broker.rows.writing import VERDICT_FIELDS, failure_marks, verdict_fields
from gym_facade.bodies import Body, dumps

_GYM_FIELDS = frozenset(
    {
        # Which rollout a result is.
        *(PARAMS, "response", "agent_ref", "agent_name", "task_source", "skills_ref", "stage_index"),
        *("task_id", "problem_id", "instance_id", "task_input", "episode_id", "capture_rollout_id"),
        # What Gym's agents and collector write into a result, or act on.
        *("error", "resolved", "elapsed_seconds", "verification_skipped"),
        *("invalid_judge_response", "reuse_cached_deliverable"),
        # What its statistics add from the response's usage.
        *("input_tokens", "output_tokens", "total_tokens"),
    }
)
_RESERVED_NAMES = VERDICT_FIELDS | _GYM_FIELDS | {"scores", "split", "index", ""}
_ALWAYS_ECHOED = (PARAMS, "response", "agent_ref")
_GYM_PREFIXES = ("_", "ng_")


class Echo:
    """Keeps the request's bytes and lets its parsed form go, which is several times their size."""

    def __init__(self, body: Body, *, typed: bool) -> None:
        self._typed = typed
        self._config = body.fields.get("instance_config")
        self._names = body.fields.keys() - VERDICT_FIELDS
        holds_a_verdict = len(self._names) < len(body.fields)
        self._json = _without_verdict(body.json) if holds_a_verdict else body.json.rstrip()

    def with_verdict(self, verdict: Verdict, episode: str, absent_scores: Collection[str] = ()) -> bytes:
        """`absent_scores` are written as null, which no statistic counts, unless the verdict has them."""
        added = verdict_fields(verdict, episode, self._config)
        # In the typed flow, a result with an `_ng_` field ends Gym's whole collection.
        if self._typed:
            added = {name: value for name, value in added.items() if not name.startswith("_ng_")}
        elif verdict.failure:
            added = failure_marks(added) | added
        self._add_scores(added, {**dict.fromkeys(absent_scores), **verdict.scores})
        # Gym makes a metric of every number in a reply, so what its server left out must stay out.
        omitted = {name for name in verdict.omitted if name not in _ALWAYS_ECHOED and not name.startswith("_ng_")}
        if not omitted and self._names.isdisjoint(added):
            return b",".join((memoryview(self._json)[:-1], memoryview(dumps(added))[1:]))
        echoed = {name: value for name, value in exact_json.loads(self._json).items() if name not in omitted}
        return dumps(echoed | added)

    def _add_scores(self, added: Fields, scores: Mapping[str, float | None]) -> None:
        taken = self._names | added.keys()
        for name, score in scores.items():
            if not (name in taken or name in _RESERVED_NAMES or name.startswith(_GYM_PREFIXES)):
                added[name] = score
            elif (other_name := f"scores/{name}") not in taken and other_name not in scores:
                added[other_name] = score


def _without_verdict(request: bytes) -> bytes:
    return dumps({name: value for name, value in exact_json.loads(request).items() if name not in VERDICT_FIELDS})
