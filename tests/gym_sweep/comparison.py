"""Where two plays of the same scripts differ.

Two things are meant to differ. A rollout that fails directly, or that has a `cause_to_mask`, must be masked through us.
And our verify reply may add the facade's own fields, and those of the request that Gym's collector restores anyway.
"""

from typing import NamedTuple

_FACADES_FIELDS = {
    "mask_sample",
    "failure_kind",
    "failure_reason",
    "instance_config",
    "broker_episode",
    "broker_version",
    "_ng_failure_class",
    "_ng_failure_message",
}
_RESTORED_FIELDS = {"responses_create_params", "response", "agent_ref", "_ng_task_index", "_ng_rollout_index"}
_METRICS = ("key_metrics", "agent_metrics", "failed")
_ABSENT = "(absent)"


class Difference(NamedTuple):
    place: tuple
    direct: object
    other: object

    def __str__(self):
        return f"{'/'.join(map(str, self.place))}: directly {self.direct!r:.200}, through us {self.other!r:.200}"


def differences(direct, other):
    found = []
    for number, pair in enumerate(zip(direct.rollouts, other.rollouts, strict=True)):
        found += _between_rollouts(("rollout", number), *pair)
    for name in _METRICS:
        found += _between((name,), direct.metrics.get(name), other.metrics.get(name))
    return found


def not_by_chance(found, direct, again):
    """Those of `found` at whose places a second direct play agrees with the first. Chance never explains a mask."""
    varying = {each.place for each in differences(direct, again)}
    return [each for each in found if each.place not in varying or each.place[-1] == "mask_sample"]


def is_masked(verify):
    config = verify.get("instance_config") or {}
    return bool(verify.get("mask_sample") or config.get("mask_sample") or verify.get("_ng_failure_class"))


def _between_rollouts(place, direct, other):
    if cause := direct.failure or direct.cause_to_mask:
        if not (other.failure or is_masked(other.verifies[-1])):
            yield Difference((*place, "mask_sample"), cause, f"scored {other.verifies[-1]['reward']}")
    elif other.failure:
        yield Difference((*place, "failure"), "", other.failure)
    else:
        yield from _between_verifies((*place, "verify"), direct.verifies[-1], other.verifies[-1])
    if direct.calls and not direct.cause_to_mask:  # a seed that fails directly is followed by no call
        yield from _between((*place, "calls"), direct.calls, other.calls)


def _between_verifies(place, direct, other):
    if is_masked(direct) != is_masked(other):
        yield Difference((*place, "mask_sample"), is_masked(direct), other.get("failure_reason") or is_masked(other))
        return
    may_be_added = _FACADES_FIELDS | _RESTORED_FIELDS
    other = {name: value for name, value in other.items() if name in direct or name not in may_be_added}
    yield from _between(place, _without_flag(direct), _without_flag(other))


def _without_flag(verify):
    config = verify.get("instance_config") or {}
    return verify | {"instance_config": {name: value for name, value in config.items() if name != "mask_sample"}}


def _between(place, direct, other):
    if isinstance(direct, list) and isinstance(other, list):
        direct = dict(enumerate(direct))
        other = dict(enumerate(other))
    if isinstance(direct, dict) and isinstance(other, dict):
        for name in direct | other:
            yield from _between((*place, name), direct.get(name, _ABSENT), other.get(name, _ABSENT))
    elif direct != other:
        yield Difference(place, direct, other)
