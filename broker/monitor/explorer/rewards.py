"""What the status page draws its charts of rewards from."""

import json
from dataclasses import asdict
from typing import Any

from broker.core.results import MAX_JOBS
from broker.journal.curves import Curve, curves_of
from broker.journal.index import Index
from broker.monitor.explorer import Answer
from broker.monitor.wording import excerpt, local_time


def rewards_of(index: Index, bundle: str) -> Answer:
    return Answer(200, json.dumps({"curves": list(map(_shown, curves_of(index, bundle, MAX_JOBS)))}))


def no_rewards(cause: str) -> Answer:
    return Answer(200, json.dumps({"curves": [], "problem": cause}))


def _shown(curve: Curve) -> dict[str, Any]:
    times = {"first_at": local_time(curve.first_at), "last_at": local_time(curve.last_at)}
    return asdict(curve) | times | {"name": excerpt(curve.job)}
