"""How a row gets an OpenEnv reset's observation to the model. The source, `check` and the export all keep to this.

A row's prompt may hold that observation. The row then has its digest, and an episode that begins otherwise is masked.
Or the row asks for a tool that shows it. The export and `check` read first observations through that same tool.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from broker.episodes import Catalog, Task, Tool

RESET = "reset"
OBSERVE = "observe"
DIGEST = "observation_digest"
"""The fields of a row."""

DEFAULT_INSTRUCTIONS = "Use your tools to act in this environment, and do as well as you can."
_DESCRIPTION = "Shows the environment's first observation, which may hold your task."


def observe_tool(others: Sequence[Tool]) -> Tool:
    """Named `observe`, unless the environment has a tool of its own by that name."""
    taken = {tool.name for tool in others}
    name = OBSERVE
    while name in taken:
        name += "_first"
    return Tool(name, _DESCRIPTION)


def observe_tool_among(tools: Sequence[Tool]) -> Tool | None:
    return next((tool for tool in tools if tool.description == _DESCRIPTION), None)


def prompt_showing(observation: str, instructions: str = DEFAULT_INSTRUCTIONS) -> str:
    return instructions if observation == "{}" else f"{instructions}\n\n{observation}"


def digest_of(observation: str) -> str:
    """Whatever the order of its keys. The prefix keeps a data frame from reading it as a number."""
    canonical = json.dumps(json.loads(observation), sort_keys=True)
    return f"blake2b:{hashlib.blake2b(canonical.encode(), digest_size=12).hexdigest()}"


def lists_tasks_without_prompts(catalog: Catalog) -> bool:
    """Such a task is played from a row, whose reset names it."""
    return catalog.whole_rows and bool(catalog.tasks) and not any(task.prompt for task in catalog.tasks)


def reset_of(task: Task, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that reset a listed task, or the nth of a server that lists none, for which it has no split."""
    listed = {"split": task.split, "index": task.index} if task.split else {}
    return {**given, **listed, "seed": task.index + 1}  # many an environment takes a seed of 0 for none
