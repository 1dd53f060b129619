"""The verify reply: the request as it came, with the verdict added.

Token ids and logprobs make up nearly all of it, so where no field clashes they are copied as bytes.
"""

from typing import Any

import orjson

from broker.episodes import MAX_REASON_LENGTH, Verdict
from gym_facade.bodies import Body, dumps

_VERDICT_FIELDS = frozenset(
    {
        "reward",
        "reward_components",
        "mask_sample",
        "failure_kind",
        "failure_reason",
        "broker_episode",
        "instance_config",
    }
)


class Echo:
    """Keeps the request's bytes and lets its parsed form go, which is several times their size."""

    def __init__(self, body: Body) -> None:
        self._config = body.fields.get("instance_config")
        self._names = body.fields.keys() - _VERDICT_FIELDS
        stale = len(self._names) < len(body.fields)
        self._json = dumps(_without_verdict(orjson.loads(body.json))) if stale else body.json.rstrip()

    def with_verdict(self, verdict: Verdict, episode: str) -> bytes:
        added = verdict_fields(verdict, episode, self._config)
        if self._names.isdisjoint(added):
            return b",".join((memoryview(self._json)[:-1], memoryview(dumps(added))[1:]))
        return dumps(orjson.loads(self._json) | added)


def verdict_fields(verdict: Verdict, episode: str, config: object = None) -> dict[str, Any]:
    fields: dict[str, Any] = {"failure_kind": None, "failure_reason": None}
    if verdict.scores:
        fields["scores"] = verdict.scores
    if verdict.components:
        fields["reward_components"] = verdict.components
    if verdict.extra:
        fields |= orjson.loads(verdict.extra)
    if failure := verdict.failure:
        fields.pop("reward_components", None)  # they would not add up to the 0
        suffix = "" if verdict.extra else f" (episode {episode})"  # a Gym server's own words stay as they are
        reason = failure.reason[: MAX_REASON_LENGTH - len(suffix)] + suffix
        fields |= {"failure_kind": failure.kind, "failure_reason": reason, "broker_episode": episode}
    # Gym reads the first flag, and NeMo RL only the second.
    config, masked = fields.get("instance_config", config), {"mask_sample": failure is not None}
    return (
        fields
        | masked
        | {"instance_config": (config if isinstance(config, dict) else {}) | masked, "reward": verdict.reward}
    )


def _without_verdict(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in _VERDICT_FIELDS}
