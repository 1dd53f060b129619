"""What a reader of the journal needs of a seed's task. A Gym server's task is a whole row, of any shape."""

import hashlib
from typing import Any

from broker import exact_json
from broker.episodes import EpisodeFailed
from broker.messages import objects_in, text_in
from broker.sources.rows import Row
from broker.wire import broker_pb2 as pb

_SYSTEM_ROLES = ("system", "developer")


def task_name(task: pb.Task) -> str:
    """The same for every rollout of a task."""
    if task.task_id:
        return task.task_id
    if task.split or not task.row:
        return f"{task.split}[{task.index}]"
    # Trainers number their rollouts in fields that begin with _.
    fields = {name: value for name, value in _fields(task.row).items() if not name.startswith("_")}
    fields.pop("agent_ref", None)
    try:
        written = exact_json.dumps({name: fields[name] for name in sorted(fields)})
    except (ValueError, TypeError):  # it is nested too deeply
        written = task.row
    return f"row-{hashlib.blake2b(written, digest_size=6).hexdigest()}"


def prompts_in(row: bytes) -> tuple[str, str]:
    """The row's system prompt, and its other messages."""
    params = _fields(row).get("responses_create_params")
    if not isinstance(params, dict):
        return "", ""
    system = [text_in(params.get("instructions"))]
    given = params.get("input")
    others = [given] if isinstance(given, str) else []
    for message in objects_in(given):
        texts = system if message.get("role") in _SYSTEM_ROLES else others
        texts.append(text_in(message.get("content")))
    return "\n\n".join(filter(None, system)), "\n\n".join(filter(None, others))


def _fields(row: bytes) -> dict[str, Any]:
    try:
        return Row.parse(row).data
    except EpisodeFailed:
        return {}
