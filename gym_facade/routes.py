"""Gym's routes, each a request to the broker.

The model's tool name goes into the path unchecked, so any route here may be called by the model, with the rollout's
cookie and arguments of its choosing. It gains nothing by that: see `marks.py`, `receipts.py` and `close_session`.
"""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import Awaitable
from functools import partial
from urllib.parse import unquote

from starlette.responses import Response

from broker.client import Client, Episode
from broker.client.client import new_episode_id
from broker.client.episode import CLOSED
from broker.episodes import (
    GYM_ROUTES,
    NO_COOKIE,
    NO_EPISODE,
    RECEIPT,
    UNPLAYED,
    EpisodeFailed,
    Failure,
    Kind,
    Output,
    Task,
    Verdict,
    hash_of_reply,
)
from gym_facade import marks, rows
from gym_facade.aggregate import aggregate
from gym_facade.attempts import read_attempt
from gym_facade.bodies import BadRequest, Body, dumps, read_object
from gym_facade.bundle_choice import BundleChoice
from gym_facade.cookie import Cookie, Stage
from gym_facade.echo import Echo, verdict_fields
from gym_facade.metrics import Metrics
from gym_facade.options import FacadeOptions
from gym_facade.posts import TEXT, Post, reply
from gym_facade.receipts import forfeited, is_forfeit, verified_by_model
from gym_facade.recorded import read_calls, score_anew
from gym_facade.reward_names import RewardNames
from gym_facade.skim import read_verify

TOKEN_HEADER = "X-NeMo-Gym-Session-Token"

_VERIFY_RULE = "A verify repeats the seeded row's fields and prompt, and adds a response."
_ANOTHER_REPLY = Failure(
    Kind.STALE_COOKIE, "the episode has been scored for another reply of the model's. Seed again for each new try."
)
_BODILESS_STATUSES = (204, 304)

log = logging.getLogger(__name__)


class Routes:
    def __init__(self, client: Client, options: FacadeOptions, choice: BundleChoice, metrics: Metrics) -> None:
        self._client = client
        self._options = options
        self._choice = choice
        self._metrics = metrics
        self._names = RewardNames()
        self._unreachable = Failure(
            Kind.BROKER_UNREACHABLE, f"the broker at {options.broker} was away for too long, or refused the facade."
        )

    async def seed_session(self, post: Post) -> Response:
        body = read_object(post.body)
        named_episode = self._episode_named_by(body.fields)
        typed = named_episode is not None
        cookie = post.head.cookie
        is_repeat = cookie is not None and cookie.episode == named_episode
        if cookie and cookie.stage is not Stage.FINISHED and not is_repeat:
            raise BadRequest(409, _not_a_tool("seed_session", "A seed comes without another open episode's cookie."))
        row = rows.typed_row(body.fields) if typed else body.fields
        task_id = rows.typed_task_id(body.fields) if typed else None
        if cookie is None or not is_repeat:
            cookie = _new_cookie(named_episode, row, cookie)

        episode = self._client.episode(cookie.episode)
        try:
            components = await episode.seed(
                self._choice.name(),
                self._options.job,
                Task.named_by({"task_id": task_id} | row, body.json),
                shown=self._tools_shown(row),
                keyed=typed,
                resends=post.head.resends,
                attempt=read_attempt(row),
            )
        except EpisodeFailed as failed:
            if typed and failed.failure.kind == Kind.CLOSED:
                raise BadRequest(409, failed.failure.reason) from None
            # An error here would fail the trainer's whole batch. The verify masks this one rollout.
            episode.give_up(failed.failure)
            cookie = _after_failure(cookie, failed.failure)
            if self._options.masked_as_error:
                return self._mask_as_error(failed.failure, cookie)
        else:
            self._names.learn_from_seed(components)
        return reply(dumps(self._seeded(body.fields, cookie)), cookie)

    async def tool(self, post: Post) -> Response:
        head = post.head
        cookie = head.cookie
        if cookie is None:
            raise BadRequest(
                400, "there is no episode cookie. POST the row to /seed_session first, and keep its cookie."
            )
        tool = unquote(post.tool)
        if tool in GYM_ROUTES:
            return _output_reply(Output.unknown_tool(tool), cookie)
        if cookie.stage is Stage.UNREACHABLE:
            return self._failed_call(self._unreachable, cookie)

        episode = self._client.episode(cookie.episode)
        try:
            step = await episode.step(tool, post.body, seen=cookie.step, resends=head.resends, key=head.idempotency_key)
        except EpisodeFailed as failed:
            return self._failed_call(failed.failure, cookie)
        next_cookie = cookie.at_step(step.number)
        # Until a caller has sent back a later cookie, only a cut connection tells its resend from a second call.
        if cookie.step == 0 < next_cookie.step and head.resends and post.connection:
            without_output = step._replace(output=Output(""))  # which an idle connection should not keep alive
            post.connection.doubt_if_cut(partial(episode.doubt, without_output))
        return _output_reply(step.output, next_cookie)

    async def verify(self, post: Post) -> Response:
        body = read_verify(post.body)
        cookie = post.head.cookie
        if not rows.has_response(body.fields):
            raise BadRequest(422, _not_a_tool("verify", _VERIFY_RULE))
        if cookie is None:
            return await self._verify_without_cookie(body)

        # Ahead of the marks, which are another row's if the model has seeded one.
        spoiled = verified_by_model(cookie, body.fields["response"])
        if spoiled in (None, cookie.episode) and (refusal := _refusal_of(body.fields, cookie)):
            return refusal
        echo = Echo(body, typed=cookie.typed)
        verdict = await self._verdict_without_scoring(body, cookie, spoiled)
        if verdict is None:
            last_reply = rows.last_reply(body.fields["response"])
            scoring = self._score(body, last_reply, cookie, post.head.resends)
            del body  # several times the size of the request, and scoring may take long
            verdict = await scoring
            if verdict.failure == UNPLAYED:
                verdict = await self._score_unplayed(post, last_reply, cookie)
            self._names.learn_from_verdict(verdict)
            if spoiled:
                verdict = forfeited(verdict, scored_for_model=cookie.stage is Stage.FINISHED)
            elif verdict.reply_hash not in (None, hash_of_reply(last_reply)):
                verdict = Verdict(failure=_ANOTHER_REPLY, version=verdict.version)
        return self._verdict_reply(verdict, echo, cookie.at_stage(Stage.FINISHED))

    async def close_session(self, post: Post) -> Response:
        """In the legacy flow, the model's close looks like the trainer's. So the episode is scored all the same."""
        fields = read_object(post.body).fields
        cookie = post.head.cookie
        if cookie and cookie.stage is not Stage.FINISHED and not cookie.typed:
            await self._close(cookie.episode, by_model=True)
            cookie = cookie.at_stage(Stage.CLOSED)
        elif "episode_id" in fields and (named_episode := self._episode_named_by(fields)):
            await self._close(named_episode)
            if cookie and cookie.episode == named_episode:
                cookie = cookie.at_stage(Stage.FINISHED)
        elif cookie and cookie.stage is not Stage.FINISHED:
            raise BadRequest(
                422, _not_a_tool("close_session", "A close names its resources_session_id and episode_id.")
            )
        session = fields.get("resources_session_id")
        return reply(dumps({} if session is None else {"resources_session_id": session}), cookie)

    async def aggregate_metrics(self, post: Post) -> Response:
        body = read_object(post.body)
        cookie = post.head.cookie
        may_be_the_models = cookie is not None and cookie.stage is not Stage.FINISHED
        if not may_be_the_models and (servers_own := await self._gym_servers_metrics(body)):
            return _output_reply(servers_own, cookie)
        return reply(await aggregate(body.fields), cookie)

    async def _gym_servers_metrics(self, body: Body) -> Output | None:
        try:
            return await self._client.aggregate(self._choice.name(), body.json)
        except EpisodeFailed as failed:
            if failed.failure.kind != Kind.BROKER_UNREACHABLE:
                raise BadRequest(502, f"the Gym server gave no statistics: {failed.failure.reason}") from None
            log.warning("the broker is away, so /aggregate_metrics lacks any that its source adds: %s", failed)
            return None

    async def _verify_without_cookie(self, body: Body) -> Response:
        """Some of Gym's agents never seed, and `gym eval reverify` does not. Each such verify is an episode of its own.

        With MCP the transcript need not show the calls.
        """
        # The flow is unknown, but only the legacy one passes on Gym's own fields.
        echo = Echo(body, typed="_ng_task_index" not in body.fields)
        if self._options.mcp:
            return self._verdict_reply(Verdict(failure=NO_COOKIE), echo, None)
        row = rows.row_of(body.fields)
        transcript = body.fields["response"]
        is_recorded = bool(rows.tool_outputs(transcript))
        cookie = _new_cookie(None, row, None).at_stage(Stage.FINISHED)
        episode = self._client.episode(cookie.episode)
        try:
            # No request says that its caller resends: a hang-up would cost the rollout its place in the queue.
            components = await episode.seed(
                self._choice.name(),
                self._options.job,
                Task.named_by(row, dumps(row)),
                shown=self._tools_shown(row),
                attempt=None if is_recorded else read_attempt(row),
                implied=True,
                recorded=is_recorded,
            )
            self._names.learn_from_seed(components)
            calls = read_calls(read_object(body.json).fields["response"]) if is_recorded else []
            verdict = await score_anew(episode, calls, rows.last_reply(transcript), body.json)
        except EpisodeFailed as failed:
            verdict = await _masked(episode, failed.failure)
        except asyncio.CancelledError:
            episode.give_up()
            raise
        self._names.learn_from_verdict(verdict)
        return self._verdict_reply(verdict, echo, cookie)

    async def _verdict_without_scoring(self, body: Body, cookie: Cookie, spoiled: str | None) -> Verdict | None:
        """Ends the cookie's episode, if something else decides the rollout's verdict."""
        episode = self._client.episode(cookie.episode)
        if cookie.stage is Stage.UNREACHABLE or _unreachable_tag(cookie.episode).encode() in body.json:
            episode.give_up(self._unreachable)
            return Verdict(failure=self._unreachable)
        if spoiled and spoiled != cookie.episode:
            episode.give_up()
            return forfeited(await self._client.episode(spoiled).verify(), scored_for_model=True)
        if _trainer_closed(cookie, body.fields["response"]):
            return await _masked(episode, CLOSED)
        return None

    def _score(self, body: Body, last_reply: str, cookie: Cookie, resends: bool) -> Awaitable[Verdict]:
        transcript = body.fields["response"]
        return self._client.episode(cookie.episode).verify(
            last_reply,
            request=body.json,
            # A typed seed holds no prompt, so its tools can be checked only now.
            shown=self._tools_shown(body.fields) if cookie.typed else None,
            seen=cookie.step,
            calls=rows.count_calls(transcript),
            resends=resends,
        )

    async def _score_unplayed(self, post: Post, last_reply: str, cookie: Cookie) -> Verdict:
        """An episode that was closed before any call has earned what a new one of its task earns without calls."""
        body = read_object(post.body)
        row = rows.row_of(body.fields)
        stand_in = hashlib.blake2b(cookie.episode.encode(), digest_size=16).hexdigest()
        episode = self._client.episode(stand_in)
        try:
            task = Task.named_by(row, dumps(row))
            await episode.seed(self._choice.name(), self._options.job, task, shown=self._tools_shown(row), keyed=True)
        except EpisodeFailed as failed:
            if failed.failure.kind != Kind.CLOSED:  # else an earlier verify has had it scored
                return Verdict(failure=failed.failure)
        return await self._score(body, last_reply, cookie._replace(episode=stand_in), post.head.resends)

    def _episode_named_by(self, fields: rows.Fields) -> str | None:
        """By the bundle that was given, so that the id is the same before a choice and after."""
        return rows.typed_episode(fields, self._options.job, self._options.bundle)

    def _tools_shown(self, row: rows.Fields) -> list[str] | None:
        shown = rows.tools_shown(row)
        if self._options.mcp and not shown:
            return None  # the model lists them itself
        return shown

    def _seeded(self, seed: rows.Fields, cookie: Cookie) -> rows.Fields:
        """The body of a seed's reply."""
        fields: rows.Fields = {}
        if cookie.typed:
            fields["resources_session_id"] = seed["resources_session_id"]
        if self._options.mcp:
            fields["resources_tools" if cookie.typed else "mcp"] = {
                "server_name": mcp_server_name(self._options),
                "url_path": "/mcp",
                "transport": "http",
                "headers": {TOKEN_HEADER: cookie.episode},
            }
        return fields

    async def _close(self, episode_id: str, *, by_model: bool = False) -> None:
        """Never fails, which would cost the trainer a finished rollout. The link delivers the close later."""
        episode = self._client.episode(episode_id)
        if self._client.connected:
            with contextlib.suppress(EpisodeFailed):
                await episode.close(by_model=by_model)
        else:
            episode.give_up(by_model=by_model)

    def _failed_call(self, failure: Failure, cookie: Cookie) -> Response:
        text = failure_output(failure, cookie.episode).text
        is_error = self._options.masked_as_error and failure != UNPLAYED
        status = 502 if is_error else 200
        return reply(text.encode(), _after_failure(cookie, failure), status, TEXT)

    def _verdict_reply(self, verdict: Verdict, echo: Echo, cookie: Cookie | None) -> Response:
        episode = _episode_of(cookie)
        if verdict.failure is None and not is_forfeit(verdict):
            return reply(echo.with_verdict(verdict, episode), cookie)
        if verdict.failure:
            if self._options.masked_as_error:
                return self._mask_as_error(verdict.failure, cookie, verdict.version)
            self._metrics.count_masked(verdict.failure.kind)
        return reply(echo.with_verdict(self._names.with_zeros(verdict), episode, self._names.scores), cookie)

    def _mask_as_error(self, failure: Failure, cookie: Cookie | None, version: str = "") -> Response:
        self._metrics.count_masked(failure.kind)
        fields = verdict_fields(Verdict(failure=failure, version=version), _episode_of(cookie))
        del fields["reward"]
        return reply(dumps(fields), cookie, 502)


def mcp_server_name(options: FacadeOptions) -> str:
    return options.bundle or "episode_broker"


def failure_output(failure: Failure, episode: str) -> Output:
    """What the model is told of a masked episode."""
    tag = _unreachable_tag(episode) if failure.kind == Kind.BROKER_UNREACHABLE else f"[{failure.kind}]"
    return Output(f"The environment failed, and this episode is over. {tag} {failure.reason}", is_error=True, done=True)


async def _masked(episode: Episode, failure: Failure) -> Verdict:
    """Ends the episode. If it had been masked already, that failure is the cause."""
    episode.give_up(failure)
    if failure.kind == Kind.BROKER_UNREACHABLE:
        return Verdict(failure=failure)
    ending = await episode.verify()
    return ending if ending.failure else Verdict(failure=failure, version=ending.version)


def _unreachable_tag(episode: str) -> str:
    """The one failure that the broker may not know of. A caller that drops our cookies still shows it at verify."""
    return f"[unreachable {hashlib.blake2b(episode.encode(), digest_size=6).hexdigest()}]"


def _new_cookie(named_episode: str | None, row: rows.Fields, last: Cookie | None) -> Cookie:
    field_marks = marks.field_marks(row)
    return Cookie(
        episode=named_episode or new_episode_id(),
        step=0,
        stage=Stage.OPEN,
        typed=named_episode is not None,
        marks=field_marks,
        prompt=b"" if field_marks else marks.prompt_mark(row),
        earlier=last.lineage() if last else (),
    )


def _refusal_of(request: rows.Fields, cookie: Cookie) -> Response | None:
    """A model could find its prompt's exact text by trying, so a wrong try at that leaves a receipt."""
    refusal = {"detail": _not_a_tool("verify", _VERIFY_RULE)}
    if not marks.repeats_fields(request, cookie.marks):
        return reply(dumps(refusal), cookie, 422)
    if not marks.repeats_prompt(request, cookie.prompt):
        return reply(dumps(refusal | {RECEIPT: cookie.episode}), cookie, 422)
    return None


def _trainer_closed(cookie: Cookie, transcript: rows.Fields) -> bool:
    """A close of the model's would be one call more than the episode ran, however it was spelled."""
    return cookie.stage is Stage.CLOSED and rows.count_calls(transcript) <= cookie.step


def _after_failure(cookie: Cookie, failure: Failure) -> Cookie:
    return cookie.at_stage(Stage.UNREACHABLE) if failure.kind == Kind.BROKER_UNREACHABLE else cookie


def _episode_of(cookie: Cookie | None) -> str:
    return cookie.episode if cookie else NO_EPISODE


def _not_a_tool(name: str, rule: str) -> str:
    """One message for both who may have sent the request: the model, and a trainer's author."""
    return f"{Output.unknown_tool(name).text} {rule}"


def _output_reply(output: Output, cookie: Cookie | None) -> Response:
    """With the status and media type of the Gym server that answered, if one did and they can be passed on."""
    status = output.status
    would_lose_text = status in _BODILESS_STATUSES and output.text
    if would_lose_text or not 200 <= status < 600:
        status = 200
    media_type = output.media_type.strip(" ")
    fits_a_header = media_type and media_type.isascii() and media_type.isprintable()
    return reply(output.text.encode(), cookie, status, media_type.encode() if fits_a_header else TEXT)
