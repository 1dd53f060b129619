"""/aggregate_metrics: Gym's own statistics where Gym is installed, and its headline keys where it is not."""

import asyncio
import importlib.util
import statistics
from typing import Any

import orjson

from gym_facade.bodies import BadRequest, dumps


async def aggregate(request: dict[str, Any]) -> bytes:
    results = request.get("verify_responses")
    if not (isinstance(results, list) and all(isinstance(result, dict) for result in results)):
        raise BadRequest(422, "the body needs verify_responses, a list of verify replies.")
    for result in results:
        result.pop("index", None)  # Gym would average it, as it does every number, and list it as a key metric
    summarise = _by_gym if importlib.util.find_spec("nemo_gym") else headline
    try:
        metrics = await asyncio.to_thread(summarise, results)
    except Exception as error:  # Gym's statistics raise whatever pandas does
        raise BadRequest(422, f"verify_responses cannot be summarised: {error!r}") from None
    return dumps(metrics, orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)


def _by_gym(results: list[dict[str, Any]]) -> Any:
    from nemo_gym.reward_profile import compute_aggregate_metrics

    return compute_aggregate_metrics(results).model_dump()


def headline(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Masked rollouts are counted, and are in no statistic of the reward."""
    scored = [result for result in results if not result.get("mask_sample")]
    by_task: dict[int, list[float]] = {}
    for result in scored:
        by_task.setdefault(result.get("_ng_task_index", 0), []).append(result["reward"])
    overall = _statistics([result["reward"] for result in scored])
    masked = len(results) - len(scored)
    coverage = {"coverage/measured_rollouts": len(scored), "coverage/masked_rollouts": masked} if masked else {}
    return {
        "group_level_metrics": [_statistics(by_task[task]) | {"_ng_task_index": task} for task in sorted(by_task)],
        "agent_metrics": overall | coverage,
        "key_metrics": {name: value for name, value in overall.items() if name.startswith("mean/")} | coverage,
    }


def _statistics(rewards: list[float]) -> dict[str, float]:
    if not rewards:
        return {}
    return {
        "mean/reward": statistics.fmean(rewards),
        "max/reward": max(rewards),
        "min/reward": min(rewards),
        "median/reward": statistics.median(rewards),
        "std/reward": statistics.stdev(rewards) if len(rewards) > 1 else 0.0,
    }
