"""Which Gym servers cannot be served, judged by what a server says of itself.

We carry one protocol: a seed, the model's tool calls, and a verify that holds the model's response. The seed's reply
never reaches the agent, since we answer a seed before its deploy ends. A server whose agent needs that reply, or speaks
anything else, would be scored on an episode that the model could not play.

A name alone is never the evidence. A tool may be called `step` or `reset`, and a reply may have room for a sandbox that
it leaves empty. What a server does not describe is taken to be servable, and `why_unplayable` sees its seeds.
"""

from collections.abc import Container, Iterable
from typing import Any

from broker.sources.gym.description import Description, at, fields_of

_SANDBOX_FIELDS = ("sandbox_access", "sandbox_handle", "sandbox_descriptor")
_FILE_FIELDS = ("asset_paths",)
_OBSERVATION_FIELDS = ("obs", "observation")
_HANDLE_FIELDS = ("env_id", "session_id")
_CONVERSATION_ROUTES = ("/next_user_message", "/record_agent_outputs")
_SCORED_BY_ITS_AGENT = "LegalAgentBenchResourcesServer___"
"""Starts the session cookie of one of Gym's own servers, whose verify is a stub. Its schemas do not show that."""

_INSTEAD = "Let Gym run this server directly, with the agent that its config names."


def why_unservable(openapi: dict[str, Any], cookies: Iterable[str] = ()) -> str:
    """Why the server with this /openapi.json cannot be served, and what to do instead, or "" if it can."""
    if any(name.startswith(_SCORED_BY_ITS_AGENT) for name in cookies):
        return f"its own agent scores each rollout, and its /verify always gives 0. {_INSTEAD}"
    server = Description(openapi)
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


def _steps(server: Description) -> str:
    if "/reset" not in server.routes or "/step" not in server.routes:
        return ""
    observes = _first(_OBSERVATION_FIELDS, server.always_given(server.seed_replies()))
    if "/verify" in server.routes and not observes:
        return ""  # they are tools
    return f"it is driven through /reset and /step, and only a seed, tool calls and a verify are served. {_INSTEAD}"


def _lacks_verify(server: Description) -> str:
    has_catch_all = any(route.startswith("/{") for route in server.routes)
    if "/verify" in server.routes or has_catch_all:
        return ""
    return "it speaks another protocol: it has no /verify. Give the address of a resources server."


def _seeds_a_sandbox(server: Description) -> str:
    replies = server.seed_replies()
    field = _first(_SANDBOX_FIELDS, server.always_given(replies))
    if not field and _seeds_a_handle(server):  # refused either way, and the sandbox says more
        field = _first(_SANDBOX_FIELDS, fields_of(replies))
    return field and _hands_over("a sandbox", field)


def _seeds_files(server: Description) -> str:
    field = _first(_FILE_FIELDS, server.always_given(server.seed_replies()))
    return field and _hands_over("files", field)


def _seeds_a_handle(server: Description) -> str:
    """An id that the seed makes up, and that the verify or its response must bring back."""
    made_up = server.always_given(server.seed_replies()) - fields_of(server.requests("/seed_session"))
    verifies = server.requests("/verify")
    responses = [form for verify in verifies for form in server.forms(at(verify, "properties", "response"))]
    wanted = server.always_given(verifies) | server.always_given(responses)
    field = _first(_HANDLE_FIELDS, made_up & wanted)
    return field and _needs_handle(field)


def _converses(server: Description) -> str:
    if not all(route in server.routes for route in _CONVERSATION_ROUTES):
        return ""
    routes = " and ".join(_CONVERSATION_ROUTES)
    return f"it speaks another protocol: it scores a conversation that its agent holds through {routes}. {_INSTEAD}"


def _scores_otherwise(server: Description) -> str:
    for verify in server.requests("/verify"):
        if "response" in at(verify, "properties") or verify.get("additionalProperties") is not False:
            return ""
    return f"it speaks another protocol: its /verify does not take the model's `response`. {_INSTEAD}"


def _hands_over(what: str, field: str) -> str:
    return f"its seed hands the agent {what} (`{field}`), and a seed's reply is not passed on. {_INSTEAD}"


def _needs_handle(field: str) -> str:
    return f"it speaks another protocol: its agent needs the seed's `{field}`, which is not passed on. {_INSTEAD}"


def _first(wanted: Iterable[str], found: Container[str]) -> str:
    return next((name for name in wanted if name in found), "")
