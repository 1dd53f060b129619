"""What users subclass. The broker's own process imports this, so it imports next to nothing."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

if TYPE_CHECKING:
    from broker.sources.classes.container import Container

Method = TypeVar("Method", bound=Callable[..., object])

_MARK = "_is_episode_brokers_tool"


class Environment:
    """Each episode is a new instance, with its own copy of its task and of the class's attributes.

    Give it `tasks`, methods marked with `@tool`, and `score(self, reply)`. That returns a number, or a dict of named
    parts that add up to it. `setup(self)` and `cleanup(self)` are optional. Any of them may be async.
    """

    tasks: ClassVar[Any]
    """By split: dicts that each have a "prompt", or the path of a JSONL file of them."""
    system_prompt: ClassVar[str] = ""
    image: ClassVar[str | Path | None] = None
    """An image's name, or a folder with a Dockerfile. Each episode then has a `sandbox`."""

    task: dict[str, Any]
    sandbox: "Container"


def tool(method: Method) -> Method:
    """Offers a method to the model. Its type hints and docstring say how to call it."""
    setattr(getattr(method, "__func__", method), _MARK, True)
    return method


def is_tool(member: object) -> bool:
    return getattr(getattr(member, "__func__", member), _MARK, False) is True
