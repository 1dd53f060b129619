"""What a reader of the journal needs of a seed's task. A Gym server's task is a whole row, of any shape."""

import hashlib

from broker.episodes import EpisodeFailed
from broker.parsing import exact_json
from broker.rows.first_observation import RESET
from broker.rows.row import Row
from broker.wire import broker_pb2 as pb

_SYSTEM_ROLES = ("system", "developer")


def task_name(task: pb.Task) -> str:
    """The same for every rollout of a task."""
    if task.task_id:
        return task.task_id
    if task.split or not task.row:
        return f"{task.split}[{task.index}]"
    data = _read(task.row).data
    if RESET in data and isinstance(data.get("task_id"), str):  # a seed of an OpenEnv server, as we write its row
        return str(data["task_id"])
    # Trainers number their rollouts in fields that begin with _.
    fields = {name: value for name, value in data.items() if not name.startswith("_")}
    fields.pop("agent_ref", None)
    try:
        written = exact_json.dumps({name: fields[name] for name in sorted(fields)})
    except (ValueError, TypeError):  # it is nested too deeply
        written = task.row
    return f"row-{hashlib.blake2b(written, digest_size=6).hexdigest()}"


def prompts_in(row: bytes) -> tuple[str, str]:
    """The row's system prompt, and its other messages."""
    messages = _read(row).messages
    system = [text for role, text in messages if role in _SYSTEM_ROLES]
    others = [text for role, text in messages if role not in _SYSTEM_ROLES]
    return "\n\n".join(system), "\n\n".join(others)


def _read(row: bytes) -> Row:
    try:
        return Row.parse(row)
    except EpisodeFailed:
        return Row({})
