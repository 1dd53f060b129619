"""What a source gives, made fit to leave its worker: its catalog, an episode's tools, and a verdict.

A value that has one plain meaning is taken as that, whatever its type. Any other is refused by its field's name: in a
catalog at start-up, and otherwise by masking the episode.
"""

import contextlib
import functools
import json
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import orjson

from broker.episodes import MAX_OUTPUT_BYTES, MIB, BrokerError, Catalog, EpisodeFailed, Kind, Task, Tool, Verdict
from broker.parsing import exact_json
from broker.parsing.values import as_finite, as_name, is_missing, valid
from broker.sources.reward import adding_up
from broker.wire import codec
from broker.workers.validation.tasks import validate_task


def validate_catalog(catalog: Catalog) -> Catalog:
    """Raises `BrokerError`."""
    if not isinstance(catalog, Catalog):
        raise BrokerError(f"the source's open returned {catalog!r:.100}. Return a broker.episodes.Catalog.")
    if not isinstance(catalog.tasks, Iterable):
        raise BrokerError(f"the catalog's tasks are {catalog.tasks!r:.100}. Give a list of them.")
    tasks: dict[tuple[str, int], Task] = {}
    originals: dict[tuple[str, int], Task] = {}
    for number, given in enumerate(catalog.tasks):
        try:
            task = validate_task(given)
        except ValueError as error:
            raise BrokerError(f"in the catalog's tasks[{number}], {error}") from None
        key = (task.split, task.index)
        if key in tasks:
            raise BrokerError(f'two tasks of split "{task.split}" have the index {task.index}. Give each its own.')
        tasks[key] = task
        originals[key] = given
    if not (tasks or catalog.whole_rows):
        raise BrokerError("the source lists no tasks. Give its catalog some, or set whole_rows.")
    return Catalog(
        tasks=tuple(tasks.values()),
        whole_rows=bool(catalog.whole_rows),
        any_tool=bool(catalog.any_tool),
        heavy=bool(catalog.heavy),
        components=_component_names(catalog.components),
        originals=originals,
        in_groups=bool(catalog.in_groups),
        toolsets={_key(name): _toolset(tools) for name, tools in catalog.toolsets.items()},
        own_timeout=max(0.0, as_finite(catalog.own_timeout) or 0.0),
        elsewhere=bool(catalog.elsewhere),
    )


def _toolset(tools: Sequence[Tool]) -> list[Tool]:
    try:
        encoded, _ = validate_tools(tools)
    except EpisodeFailed as failed:
        raise BrokerError(f"in the catalog's toolsets, {failed}") from None
    return codec.decode_tools(encoded)


def _component_names(given: object) -> tuple[str, ...]:
    if given is None:
        return ()
    if isinstance(given, str):
        return (valid(given),)
    if not isinstance(given, Iterable):
        raise BrokerError(f"the catalog's components are {given!r:.100}. Give a list of their names.")
    names = [_key(name) for name in given]
    return tuple(sorted(names) if isinstance(given, Set) else names)  # every worker must list them alike


def validate_tools(tools: Sequence[Tool]) -> tuple[bytes, frozenset[str]]:
    """The tools as JSON, and their names. Raises `EpisodeFailed`."""
    if isinstance(tools, Mapping) or not isinstance(tools, Iterable):
        raise _bad_tools(f"they are {tools!r:.100}. Give a list of them.")
    tools = tuple(tools)
    return _encoded_and_names(_ToolsKey(tuple(map(id, tools)), tools))


@dataclass(frozen=True)
class _ToolsKey:
    """A cache key for a sequence of tools, by the tools' identity: a schema cannot be hashed."""

    ids: tuple[int, ...]
    tools: tuple[Tool, ...] = field(compare=False)


@functools.lru_cache(maxsize=64)
def _encoded_and_names(key: _ToolsKey) -> tuple[bytes, frozenset[str]]:
    tools = [_validate_tool(tool) for tool in key.tools]
    try:
        encoded = codec.encode_tools(tools)
    except ValueError as error:
        raise _bad_tools(f"a description or parameters cannot be written as JSON: {error}.") from None
    if len(encoded) > MAX_OUTPUT_BYTES:
        raise EpisodeFailed(Kind.TOO_LARGE, f"the list of tools is over {MAX_OUTPUT_BYTES // MIB} MiB.")
    return encoded, frozenset(tool.name for tool in tools)


def _validate_tool(given: object) -> Tool:
    tool = given if isinstance(given, Tool) else Tool.described_by(given)
    if tool is None or not isinstance(tool.name, str):
        raise _bad_tools(f"one is {given!r:.100}. Give a broker.episodes.Tool, whose name is a string.")
    parameters = {} if is_missing(tool.parameters) else tool.parameters
    if not isinstance(parameters, Mapping):
        raise _bad_tools(f'the parameters of "{tool.name}" are {parameters!r:.100}. Give a JSON schema, as a dict.')
    # Model servers and chat templates expect both keys, even of a tool without arguments.
    schema = {**parameters, "type": parameters.get("type") or "object"}
    schema["properties"] = parameters.get("properties") or {}
    return Tool(valid(tool.name), as_name(tool.description) or "", schema)


def _bad_tools(problem: str) -> EpisodeFailed:
    return EpisodeFailed(Kind.ENVIRONMENT_ERROR, f"the episode's tools cannot be offered: {problem}")


def validate_verdict(verdict: Verdict, *, must_add_up: bool) -> Verdict:
    """A verdict that a trainer can use: finite floats throughout, or masked with a reward of 0."""
    try:
        return _validate_verdict(verdict, must_add_up)
    except ValueError as error:
        return Verdict.masked(Kind.SCORING_FAILED, str(error))


def _validate_verdict(verdict: Verdict, must_add_up: bool) -> Verdict:
    if not isinstance(verdict, Verdict):
        raise ValueError(f"scoring returned {verdict!r:.100}. Return a broker.episodes.Verdict.")
    scores = _finite_values(_table("scores", verdict.scores))
    extra = _json_object(verdict.extra)
    if verdict.failure:
        return Verdict(scores=scores, failure=verdict.failure, extra=extra, omitted=verdict.omitted)
    reward = as_finite(verdict.reward)
    given = _table("components", verdict.components)
    components = _finite_values(given)
    if reward is None or len(components) < len(given):
        raise ValueError(f"the reward or a component is not a finite number: {verdict!r:.200}")
    parts = adding_up(components, reward)
    if parts is None and must_add_up:
        raise ValueError(f"the components add up to {sum(components.values())}, not to {reward}.")
    return Verdict(reward, parts or components, scores, extra=extra, omitted=verdict.omitted)


def _table(what: str, given: Any) -> dict[str, object]:
    if given is None:
        return {}
    if not hasattr(given, "items"):  # which a pandas Series has too
        raise ValueError(f"the verdict's {what} are {given!r:.100}. Give a dict from names to numbers.")
    return {_key(name): value for name, value in given.items()}


def _key(name: object) -> str:
    return as_name(name) or str(name)


def _finite_values(table: Mapping[str, object]) -> dict[str, float]:
    numbers = {name: as_finite(value) for name, value in table.items()}
    return {name: number for name, number in numbers.items() if number is not None}


def _json_object(extra: object) -> bytes:
    """As strict JSON, since a reply that Gym cannot parse fails the trainer's whole batch."""
    if not extra:
        return b""
    with contextlib.suppress(ValueError):
        if isinstance(extra, bytes) and isinstance(orjson.loads(extra), dict):
            return extra
    try:
        fields = json.loads(extra) if isinstance(extra, bytes | str) else extra
        if isinstance(fields, Mapping):
            written = exact_json.dumps(fields)
            orjson.loads(written)  # Gym's parser, which refuses an integer too large for a float
            return written
    except ValueError as error:
        raise ValueError(f"the verdict's extra is not JSON: {error}.") from None
    raise ValueError(f"the verdict's extra is {extra!r:.100}. Give a JSON object.")
