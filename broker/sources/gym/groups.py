"""A group is the rollouts of one prompt. Some servers answer no verify of a group until they have all of them."""

import hashlib
from typing import Any

from broker.sources.gym.description import Description, fields_of
from broker.sources.rows import Row

GROUP_ID = "_ng_group_id"
_GROUP_FIELDS = (GROUP_ID, "_ng_task_index")
"""As NeMo RL and Gym stamp them on a row."""


def verifies_in_groups(openapi: dict[str, Any]) -> bool:
    """Whether the server's verify request has a field for the group."""
    return GROUP_ID in fields_of(Description(openapi).requests("/verify"))


def group_of(row: Row, *, or_prompt: bool) -> bytes | None:
    """What the rows of one group have in common. With `or_prompt`, one that names no group is known by its prompt."""
    for name in _GROUP_FIELDS:
        if row.data.get(name) is not None:
            return ascii(row.data[name]).encode()
    if not or_prompt:
        return None
    match row.data:
        case {"responses_create_params": {"input": prompt}}:
            return ascii(prompt).encode()
    return ascii(row.fields.get("task_id")).encode()  # a typed seed holds no prompt


def rank(group: bytes, replica: str) -> bytes:
    """Every worker puts a group on its lowest replica, so all agree, and one that goes moves no other's groups."""
    return hashlib.blake2b(replica.encode() + group, digest_size=8).digest()
