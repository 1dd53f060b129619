"""Whether an error that answers a step was the action's, and so the model's, or the environment's.

The server validates an action and runs it inside one `try`, so its codes do not tell. An invalid action gives any of
three, and so does an environment that fails to build its observation:

| Code | From validating an action | From running it |
|---|---|---|
| `VALIDATION_ERROR` | A field is missing or wrong. | A pydantic error in the environment |
| `EXECUTION_ERROR` | A validator raised `TypeError` or the like. | Any other exception |
| `SESSION_ERROR` | A validator raised `ValueError`, which cannot be sent. | The same, of another model's validator |

So the action is sent again, spoiled by a `metadata` that is a number. It is then validated, and cannot run. If the
error comes back, it was the action's.

A `SESSION_ERROR` has ended the session, and a validator of the whole action does not run on a spoiled one. There the
action goes unspoiled to a new session, without a reset. An environment that fails in the same way even so cannot be
told from a validator.
"""

from typing import Any

from tenacity import AsyncRetrying, retry_if_exception_type, wait_fixed

from broker.sources.openenv.actions import Actions
from broker.sources.openenv.connection import INVALID, SESSION_ENDED, OpenEnvConnection, ServerError
from broker.sources.protocol import SourceFull

_METADATA = "metadata"
_SPOILED = -7
_FULL_SECONDS = 0.1
"""Between tries, if another episode has taken the room that the ended session left."""


async def is_the_actions_fault(
    error: ServerError, action: dict[str, Any], actions: Actions, connection: OpenEnvConnection
) -> bool:
    if error.code == SESSION_ENDED:
        return "serializ" in error.said and await _ends_a_new_session_too(error, action, connection)
    if any(_is_plainly_about(action, finding) for finding in error.findings):
        return True
    if not actions.metadata_is_checked:
        return error.code == INVALID and all(_names_one_of({*actions.fields, *action}, each) for each in error.findings)
    again = await _error_of(action | {_METADATA: _SPOILED}, connection)
    if again is None or again.code != error.code:
        return False
    unspoiled = [finding for finding in again.findings if not _is_of_the_spoiling(finding)]
    return _kinds(error.findings) <= _kinds(unspoiled)


async def _ends_a_new_session_too(error: ServerError, action: dict[str, Any], ended: OpenEnvConnection) -> bool:
    await ended.close()  # which frees its room on the server
    async for attempt in AsyncRetrying(retry=retry_if_exception_type(SourceFull), wait=wait_fixed(_FULL_SECONDS)):
        with attempt:  # until the call's timeout
            connection = await OpenEnvConnection.dial(ended.upstream)
            try:
                again = await _error_of(action, connection)
            finally:
                await connection.abandon()
    return again is not None and (again.code, again.said) == (error.code, error.said)


async def _error_of(action: dict[str, Any], connection: OpenEnvConnection) -> ServerError | None:
    try:
        await connection.step(action)
    except ServerError as error:
        return error
    return None


def _is_plainly_about(action: dict[str, Any], finding: dict[str, Any]) -> bool:
    """Of the whole action or of its `metadata`, neither of which a spoiled action could repeat."""
    place = finding.get("loc", [])
    if place in ([], [_METADATA]) and finding.get("input") == action:
        return True
    if _METADATA not in action or _METADATA not in place[:2]:  # a union's tag may come first
        return False
    return place[-1] != _METADATA or bool(finding.get("input") == action[_METADATA])


def _is_of_the_spoiling(finding: dict[str, Any]) -> bool:
    return _METADATA in finding.get("loc", ()) and finding.get("input") == _SPOILED


def _names_one_of(fields: set[str], finding: dict[str, Any]) -> bool:
    return not fields.isdisjoint(finding.get("loc", ())[:1])


def _kinds(findings: list[dict[str, Any]]) -> set[str]:
    return {f"{finding.get('type')} at {finding.get('loc')}" for finding in findings}
