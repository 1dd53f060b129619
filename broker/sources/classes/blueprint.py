"""A user's class, checked once for all its episodes."""

import copy
import inspect
import types
from typing import Any

from broker.console.text import describe
from broker.sources.classes.environment import Environment, is_tool
from broker.sources.classes.mistakes import mistake
from broker.sources.classes.tasks import Fields
from broker.sources.classes.tools import Signature

_HOOKS = {"setup": "setup", "cleanup": "cleanup", "teardown": "cleanup"}
"""By what people also call them, in lower case and without underscores."""
_OURS = ("tasks", "task", "sandbox", "score", "setup", "cleanup", "image", "system_prompt")


class Blueprint:
    def __init__(self, owner: type[Environment]) -> None:
        """Raises `BrokerError`."""
        self.owner = owner
        members = {name: member for each in reversed(owner.__mro__) for name, member in vars(each).items()}
        blank = object.__new__(owner)
        _check_hooks(blank, members)
        self.signatures = {name: _signature(blank, name) for name, member in members.items() if is_tool(member)}
        self.tools = [signature.tool for signature in self.signatures.values()]
        self.takes_reply = bool(inspect.signature(_method(blank, "score")).parameters)
        self._state = {name: member for name, member in members.items() if _is_state(name, member)}
        for name, value in self._state.items():
            _check_copying(owner, name, value)

    def new(self, task: Fields) -> Environment:
        """Its `__init__` has yet to run."""
        instance = object.__new__(self.owner)
        vars(instance).update(copy.deepcopy(self._state | {"task": task}))
        return instance


def _is_state(name: str, member: object) -> bool:
    is_pythons = name.startswith(("__", "_abc_"))
    return not (is_pythons or name in _OURS or hasattr(type(member), "__get__") or isinstance(member, types.ModuleType))


def _check_copying(owner: type[Environment], name: str, value: object) -> None:
    try:
        copy.deepcopy(value)
    except Exception as error:
        cause = f'"{name}" cannot be copied for each episode ({describe(error)})'
        raise mistake(owner, f"{cause}. To share it, move it out of the class. If not, make it in setup.") from None


def _signature(blank: Environment, name: str) -> Signature:
    method = _method(blank, name)
    if name in _OURS:
        raise mistake(method, f'"{name}" is not for the model to call. Remove its @tool, or rename it.')
    return Signature(name, method)


def _method(blank: Environment, name: str) -> Any:
    method = getattr(blank, name)
    if not callable(method):
        raise mistake(type(blank), f'"{name}" is {method!r:.80}, and must be a method. Rename it.')
    if inspect.ismethod(method) and next(iter(inspect.signature(method.__func__).parameters), "") not in (
        "self",
        "cls",
    ):
        raise mistake(method, f'"{name}" lacks self. Make that its first argument.')
    return method


def _check_hooks(blank: Environment, members: dict[str, Any]) -> None:
    owner = type(blank)
    if "score" not in members:
        raise mistake(owner, f"{owner.__name__} has no score. Add `def score(self, reply: str) -> float`.")
    for name, member in members.items():
        meant = _HOOKS.get(name.lower().replace("_", ""))
        if meant and meant not in members and inspect.isfunction(member) and not is_tool(member):
            raise mistake(member, f'"{name}" would never be called. Name it "{meant}".')
    for name, most in {"__init__": 0, "setup": 0, "score": 1, "cleanup": 0}.items():
        if members.get(name, object.__init__) is not object.__init__:
            method = _method(blank, name)
            signature = inspect.signature(method)
            try:
                signature.bind(*[""] * min(most, len(signature.parameters)))
            except TypeError:
                given = "self and the model's last reply" if most else "self"
                raise mistake(method, f'"{name}" is given only {given}. Its task is in self.task.') from None
