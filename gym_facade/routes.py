"""Gym's routes, each a request to the broker.

The model's tool name goes into the path unchecked, so any route here may be called by the model, with the rollout's
cookie and arguments of its choosing. No route lets that score, reveal a reward or start an episode.
"""

import contextlib
import hashlib
from functools import partial
from typing import NamedTuple

from broker.client import Client
from broker.client.client import new_episode_id
from broker.episodes import GYM_ROUTES, EpisodeFailed, Failure, Kind, Output, Task, Verdict
from gym_facade import rows
from gym_facade.aggregate import aggregate
from gym_facade.attempts import read_attempt
from gym_facade.bodies import Refused, dumps, read_object
from gym_facade.connection import Connection
from gym_facade.cookie import Cookie, Stage
from gym_facade.echo import Echo, verdict_fields
from gym_facade.options import FacadeOptions
from gym_facade.reward_names import RewardNames
from gym_facade.skim import read_verify

TOKEN_HEADER = "X-NeMo-Gym-Session-Token"
JSON, TEXT = b"application/json", b"text/plain; charset=utf-8"
_FORFEIT = Verdict(extra=dumps({"failure_reason": "the model ended its own episode by calling one of Gym's routes."}))


class Request(NamedTuple):
    connection: Connection
    cookie: Cookie | None
    body: bytes
    resends: bool
    """The caller is Gym's client, which sends a request again when its connection drops."""
    key: bytes


class Response(NamedTuple):
    body: bytes
    cookie: Cookie | None
    status: int = 200
    media_type: bytes = JSON
    masked: Failure | None = None


class Routes:
    def __init__(self, client: Client, options: FacadeOptions) -> None:
        self._client = client
        self._options = options
        self._names = RewardNames()
        self._unreachable = Failure(
            Kind.BROKER_UNREACHABLE, f"the broker at {options.broker} was away for too long, or refused the facade."
        )

    async def seed_session(self, request: Request) -> Response:
        options, body, old = self._options, read_object(request.body), request.cookie
        key = rows.typed_key(body.fields, options.job, options.bundle)
        if old and old.stage is not Stage.FINISHED and old.episode != key:
            raise Refused(409, _not_a_tool("seed_session", "A seed comes without another open episode's cookie."))
        row, task_id = body.fields, None
        if key:
            row, named = body.fields.get("task_data"), body.fields.get("task_id")  # type: ignore[assignment]
            if not isinstance(row, dict):
                raise Refused(422, "a seed with a resources_session_id needs task_data, an object.")
            task_id = named.get("task_id") if isinstance(named, dict) else None
        cookie = Cookie(key or new_episode_id(), 0, Stage.OPEN, bool(key), rows.marks(row))
        cookie = old if old and old.episode == key else cookie
        episode, task = self._client.episode(cookie.episode), Task.named_by({"task_id": task_id} | row, body.json)
        try:
            components = await episode.seed(
                options.bundle,
                options.job,
                task,
                shown=self._shown(row),
                keyed=bool(key),
                resends=request.resends,
                attempt=read_attempt(row),
            )
            self._names.learn_from_seed(components)
        except EpisodeFailed as failed:
            if key and failed.failure.kind == Kind.CLOSED:
                raise Refused(409, failed.failure.reason) from None
            # An error here would fail the trainer's whole batch. The verify masks this one rollout.
            episode.give_up(failed.failure)
            cookie = self._after(failed.failure, cookie)
            if options.masked_as_error:
                return _error_for(failed.failure, cookie)
        reply: dict[str, object] = {"resources_session_id": body.fields["resources_session_id"]} if key else {}
        if options.mcp:
            access = {"url_path": "/mcp", "transport": "http", "headers": {TOKEN_HEADER: cookie.episode}}
            reply["resources_tools" if key else "mcp"] = {"server_name": options.bundle or "episode_broker", **access}
        return Response(dumps(reply), cookie)

    async def tool(self, request: Request, name: str) -> Response:
        cookie = request.cookie
        if cookie is None:
            raise Refused(400, "there is no episode cookie. POST the row to /seed_session first, and keep its cookie.")
        if name in GYM_ROUTES:
            return _text(Output.unknown_tool(name), cookie)
        episode = self._client.episode(cookie.episode)
        try:
            if cookie.stage is Stage.UNREACHABLE:
                raise EpisodeFailed(self._unreachable.kind, self._unreachable.reason)
            step = await episode.step(name, request.body, seen=cookie.step, resends=request.resends, key=request.key)
        except EpisodeFailed as failed:
            cookie = self._after(failed.failure, cookie)
            output = failure_output(failed.failure, cookie.episode)
            if self._options.masked_as_error:
                return Response(output.text.encode(), cookie, 502, TEXT)
            return _text(output, cookie)
        if step.number > cookie.step and cookie.stage is not Stage.FINISHED:
            if request.resends and not cookie.step:
                request.connection.doubt_if_cut(partial(episode.doubt, step._replace(output=Output(""))))
            cookie = Cookie(cookie.episode, step.number, cookie.stage, cookie.typed, cookie.marks)
        return _text(step.output, cookie)

    async def verify(self, request: Request) -> Response:
        body, cookie = read_verify(request.body), request.cookie
        if not rows.is_verify_of(body.fields, cookie.marks if cookie else b""):
            raise Refused(422, _not_a_tool("verify", "A verify repeats the seeded row's fields and adds a response."))
        # Without a cookie the flow is unknown, but only the legacy one passes on Gym's own fields.
        echo = Echo(body, typed=cookie.typed if cookie else "_ng_task_index" not in body.fields)
        whole = body.json
        if cookie is None:
            verdict = Verdict.masked(Kind.LOST, "the verify came without an episode's cookie. Keep the seed's cookie.")
            return self._verdict(verdict, echo, None)
        episode, response = self._client.episode(cookie.episode), body.fields["response"]
        if cookie.stage is Stage.UNREACHABLE or _unreachable_tag(cookie.episode).encode() in whole:
            episode.give_up(self._unreachable)
            verdict = Verdict(failure=self._unreachable)
        elif _model_ended(cookie, response):
            # A mask would let a policy that is about to fail drop out of the loss.
            verdict = _FORFEIT
        else:
            reply, shown = rows.last_reply(response), self._shown(body.fields) if cookie.typed else None
            calls = rows.count_calls(response)
            del body, response
            verdict = await episode.verify(
                reply, request=whole, shown=shown, seen=cookie.step, calls=calls, resends=request.resends
            )
            self._names.learn_from_verdict(verdict)
        return self._verdict(verdict, echo, cookie.at(Stage.FINISHED))

    async def close_session(self, request: Request) -> Response:
        fields, cookie = read_object(request.body).fields, request.cookie
        closing: str | None
        if cookie and not cookie.typed and cookie.stage is not Stage.FINISHED:
            closing, cookie = cookie.episode, cookie.at(Stage.CLOSED)
        elif (
            closing := rows.typed_key(fields, self._options.job, self._options.bundle)
            if "episode_id" in fields
            else None
        ):
            cookie = cookie.at(Stage.FINISHED) if cookie and cookie.episode == closing else cookie
        elif cookie and cookie.typed and cookie.stage is not Stage.FINISHED:
            raise Refused(422, _not_a_tool("close_session", "A close names its resources_session_id and episode_id."))
        if closing:
            episode = self._client.episode(closing)
            if self._client.connected:
                # Failing here would cost the trainer a finished rollout, and the link delivers the close later.
                with contextlib.suppress(EpisodeFailed):
                    await episode.close()
            else:
                episode.give_up()
        session = fields.get("resources_session_id")
        return Response(dumps({} if session is None else {"resources_session_id": session}), cookie)

    async def aggregate_metrics(self, request: Request) -> Response:
        return Response(await aggregate(read_object(request.body).fields), request.cookie)

    def _shown(self, row: rows.Fields) -> list[str] | None:
        shown = rows.tools_shown(row)
        return None if self._options.mcp and not shown else shown  # the model lists them itself

    def _verdict(self, verdict: Verdict, echo: Echo, cookie: Cookie | None) -> Response:
        if verdict.failure and self._options.masked_as_error:
            return _error_for(verdict.failure, cookie)
        episode = cookie.episode if cookie else "none"
        if verdict.failure or verdict is _FORFEIT:
            body = echo.with_verdict(self._names.with_zeros(verdict), episode, self._names.scores)
        else:
            body = echo.with_verdict(verdict, episode)
        return Response(body, cookie, masked=verdict.failure)

    @staticmethod
    def _after(failure: Failure, cookie: Cookie) -> Cookie:
        return cookie.at(Stage.UNREACHABLE) if failure.kind == Kind.BROKER_UNREACHABLE else cookie


def _model_ended(cookie: Cookie, response: rows.Fields) -> bool:
    if cookie.stage is Stage.FINISHED:
        return rows.saw_a_verdict(response)
    return cookie.stage is Stage.CLOSED and rows.called_close(response)


def failure_output(failure: Failure, episode: str) -> Output:
    """What the model is told of a masked episode."""
    tag = _unreachable_tag(episode) if failure.kind == Kind.BROKER_UNREACHABLE else f"[{failure.kind}]"
    return Output(f"The environment failed, and this episode is over. {tag} {failure.reason}", is_error=True, done=True)


def _unreachable_tag(episode: str) -> str:
    """The one failure that the broker may not know of. A caller that drops our cookies still shows it at verify."""
    return f"[unreachable {hashlib.blake2b(episode.encode(), digest_size=6).hexdigest()}]"


def _not_a_tool(name: str, rule: str) -> str:
    return f"{Output.unknown_tool(name).text} {rule}"


def _text(output: Output, cookie: Cookie) -> Response:
    media_type = output.media_type
    usable = media_type and media_type.isascii() and media_type.isprintable()
    # A status that allows no body would lose the text.
    status = output.status if 200 <= output.status < 600 and not (output.status in (204, 304) and output.text) else 200
    return Response(output.text.encode(), cookie, status, media_type.strip().encode() if usable else TEXT)


def _error_for(failure: Failure, cookie: Cookie | None) -> Response:
    fields = verdict_fields(Verdict(failure=failure), cookie.episode if cookie else "none")
    del fields["reward"]
    return Response(dumps(fields), cookie, 502, masked=failure)


def idempotency_key(header: bytes) -> bytes:
    return hashlib.blake2b(header, digest_size=16).digest() if header else b""
