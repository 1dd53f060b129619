"""Which Gym servers cannot be served, judged by what a server says of itself.

We carry one protocol: a seed, the model's tool calls, and a verify that holds the model's response. The seed's reply
never reaches the agent, since we answer a seed before its deploy ends. A server whose agent needs that reply, or speaks
anything else, would be scored on an episode that the model could not play.

A name alone is never the evidence. A tool may be called `step` or `reset`, and a reply may have room for a sandbox that
it leaves empty. What a server does not describe is taken to be servable, and `why_unplayable` sees its seeds.
"""

from collections.abc import Container, Iterable
from typing import Any

Schema = dict[str, Any]

_SANDBOX_FIELDS = ("sandbox_access", "sandbox_handle", "sandbox_descriptor")
_FILE_FIELDS = ("asset_paths",)
_OBSERVATION_FIELDS = ("obs", "observation")
_HANDLE_FIELDS = ("env_id", "session_id")
_CONVERSATION_ROUTES = ("/next_user_message", "/record_agent_outputs")
_MAX_NESTING = 8  # a schema may refer to itself

_INSTEAD = "Let Gym run this server directly, with the agent that its config names."


def why_unservable(openapi: dict[str, Any]) -> str:
    """Why the server with this /openapi.json cannot be served, and what to do instead, or "" if it can."""
    server = _Description(openapi)
    if not server.routes:
        return ""
    for rule in (_steps, _lacks_verify, _seeds_a_sandbox, _seeds_files, _seeds_a_handle, _converses, _scores_otherwise):
        if cause := rule(server):
            return cause
    return ""


def why_unplayable(seeded: dict[str, Any]) -> str:
    """Why the episode whose seed had this reply cannot be played, and what to do instead, or "" if it can."""
    given = [name for name, value in seeded.items() if value]
    if field := _first(_SANDBOX_FIELDS, given):
        return _hands_over("a sandbox", field)
    if field := _first(_FILE_FIELDS, given):
        return _hands_over("files", field)
    if "env_id" in given and _first(_OBSERVATION_FIELDS, given):
        return _needs_handle("env_id")
    return ""


class _Description:
    """An OpenAPI document. A part that is missing or malformed reads as empty."""

    def __init__(self, openapi: Schema) -> None:
        self._openapi = openapi
        self.routes = [path for path in _at(openapi, "paths") if _at(openapi, "paths", path, "post")]

    def requests(self, route: str) -> list[Schema]:
        """Each form that the route's body may take."""
        return self._bodies(_at(self._openapi, "paths", route, "post", "requestBody"))

    def seed_replies(self) -> list[Schema]:
        """Each form of the reply to a row. A typed seed's reply counts only if the server has no other."""
        replies = self._bodies(_at(self._openapi, "paths", "/seed_session", "post", "responses", "200"))
        legacy = [reply for reply in replies if "resources_session_id" not in _at(reply, "properties")]
        return legacy or replies

    def forms(self, schema: Schema, depth: int = 0) -> list[Schema]:
        """The alternatives that a schema allows, with references followed."""
        if depth > _MAX_NESTING:
            return [{}]
        if isinstance(reference := schema.get("$ref"), str):
            return self.forms(_at(self._openapi, *reference.split("/")[1:]), depth + 1)
        alternatives = [each for each in _listed(schema, "anyOf") + _listed(schema, "oneOf") if isinstance(each, dict)]
        return [form for each in alternatives for form in self.forms(each, depth + 1)] or [schema]

    def always_given(self, forms: list[Schema]) -> set[str]:
        """The fields that every form requires, and none allows to be null."""
        return set.intersection(*map(self._given, forms))

    def _given(self, form: Schema) -> set[str]:
        required = [name for name in _listed(form, "required") if isinstance(name, str)]
        return {name for name in required if not self._is_nullable(_at(form, "properties", name))}

    def _is_nullable(self, schema: Schema) -> bool:
        return any(form.get("type") == "null" for form in self.forms(schema))

    def _bodies(self, message: Schema) -> list[Schema]:
        return self.forms(_at(message, "content", "application/json", "schema"))


def _steps(server: _Description) -> str:
    if "/reset" not in server.routes or "/step" not in server.routes:
        return ""
    observes = _first(_OBSERVATION_FIELDS, server.always_given(server.seed_replies()))
    if "/verify" in server.routes and not observes:
        return ""  # they are tools
    return f"it is driven through /reset and /step, and only a seed, tool calls and a verify are served. {_INSTEAD}"


def _lacks_verify(server: _Description) -> str:
    has_catch_all = any(route.startswith("/{") for route in server.routes)
    if "/verify" in server.routes or has_catch_all:
        return ""
    return "it speaks another protocol: it has no /verify. Give the address of a resources server."


def _seeds_a_sandbox(server: _Description) -> str:
    replies = server.seed_replies()
    field = _first(_SANDBOX_FIELDS, server.always_given(replies))
    if not field and _seeds_a_handle(server):  # refused either way, and the sandbox says more
        field = _first(_SANDBOX_FIELDS, _fields(replies))
    return field and _hands_over("a sandbox", field)


def _seeds_files(server: _Description) -> str:
    field = _first(_FILE_FIELDS, server.always_given(server.seed_replies()))
    return field and _hands_over("files", field)


def _seeds_a_handle(server: _Description) -> str:
    """An id that the seed makes up, and that the verify or its response must bring back."""
    made_up = server.always_given(server.seed_replies()) - _fields(server.requests("/seed_session"))
    verifies = server.requests("/verify")
    responses = [form for verify in verifies for form in server.forms(_at(verify, "properties", "response"))]
    wanted = server.always_given(verifies) | server.always_given(responses)
    field = _first(_HANDLE_FIELDS, made_up & wanted)
    return field and _needs_handle(field)


def _converses(server: _Description) -> str:
    if not all(route in server.routes for route in _CONVERSATION_ROUTES):
        return ""
    routes = " and ".join(_CONVERSATION_ROUTES)
    return f"it speaks another protocol: it scores a conversation that its agent holds through {routes}. {_INSTEAD}"


def _scores_otherwise(server: _Description) -> str:
    for verify in server.requests("/verify"):
        if "response" in _at(verify, "properties") or verify.get("additionalProperties") is not False:
            return ""
    return f"it speaks another protocol: its /verify does not take the model's `response`. {_INSTEAD}"


def _hands_over(what: str, field: str) -> str:
    return f"its seed hands the agent {what} (`{field}`), and a seed's reply is not passed on. {_INSTEAD}"


def _needs_handle(field: str) -> str:
    return f"it speaks another protocol: its agent needs the seed's `{field}`, which is not passed on. {_INSTEAD}"


def _fields(forms: list[Schema]) -> set[str]:
    return {name for form in forms for name in _at(form, "properties")}


def _first(wanted: Iterable[str], found: Container[str]) -> str:
    return next((name for name in wanted if name in found), "")


def _at(schema: Schema, *keys: str) -> Schema:
    for key in keys:
        inner = schema.get(key)
        schema = inner if isinstance(inner, dict) else {}
    return schema


def _listed(schema: Schema, key: str) -> list[Any]:
    found = schema.get(key)
    return found if isinstance(found, list) else []
