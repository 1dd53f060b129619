"""Gym's routes. Each reads a request, makes one call to the broker, and writes the reply.

The model can reach any of them, by naming it as a tool. It gains nothing by that: see `guard.py`.
"""

import contextlib
import hashlib
import logging
from functools import partial
from urllib.parse import unquote

from starlette.responses import Response

from broker.client import Client
from broker.client.client import new_episode_id
from broker.episodes import GYM_ROUTES, NO_COOKIE, EpisodeFailed, Failure, Kind, Output, Verdict
from broker.rows.messages import last_reply
from broker.rows.row import Fields, Row
from gym_facade import guard
from gym_facade.aggregate import aggregate
from gym_facade.bodies import BadRequest, Body, dumps, read_object, read_verify
from gym_facade.cookie import Stage
from gym_facade.metrics import Metrics
from gym_facade.options import FacadeOptions
from gym_facade.posts import Post, reply
from gym_facade.readiness import BundleChoice
from gym_facade.replies import Replies, output_reply, unreachable_tag
from gym_facade.transcript import has_stray_output, read_calls, transcript_of
from gym_facade.verify_reply import Echo

log = logging.getLogger(__name__)


class Routes:
    def __init__(self, client: Client, options: FacadeOptions, choice: BundleChoice, metrics: Metrics) -> None:
        self._client = client
        self._options = options
        self._choice = choice
        self._replies = Replies(options, metrics)
        self._unreachable = Failure(
            Kind.BROKER_UNREACHABLE, f"the broker at {options.broker} was away for too long, or refused the facade."
        )

    async def seed_session(self, post: Post) -> Response:
        row = Row(*read_object(post.body))
        named_episode = self._episode_named_by(row.fields)
        cookie = post.head.cookie
        if cookie is None or cookie.episode != named_episode:
            if cookie and cookie.stage is not Stage.FINISHED:
                raise guard.refused(409, "seed_session", "A seed comes without another open episode's cookie.")
            cookie = guard.new_cookie(named_episode or new_episode_id(), row, cookie)
        if named_episode and not row.typed:
            raise BadRequest(422, "a seed with a resources_session_id needs task_data, an object.")

        try:
            components = await self._client.episode(cookie.episode).seed(
                self._choice.name(),
                self._options.job,
                row.task,
                shown=self._tools_shown(row),
                keyed=row.typed,
                resends=post.head.resends,
                attempt=row.attempt,
            )
        except EpisodeFailed as failed:
            if row.typed and failed.failure.kind == Kind.CLOSED:
                raise BadRequest(409, failed.failure.reason) from None
            return self._replies.failed_seed(failed.failure, row, cookie)
        self._replies.names.learn_from_seed(components)
        return self._replies.seeded(row, cookie)

    async def tool(self, post: Post) -> Response:
        head = post.head
        cookie = head.cookie
        if cookie is None:
            raise BadRequest(
                400, "there is no episode cookie. POST the row to /seed_session first, and keep its cookie."
            )
        tool = unquote(post.tool)
        if tool in GYM_ROUTES:
            return output_reply(Output.unknown_tool(tool), cookie)
        if cookie.stage is Stage.UNREACHABLE:
            return self._replies.failed_call(self._unreachable, cookie)

        episode = self._client.episode(cookie.episode)
        try:
            step = await episode.step(tool, post.body, seen=cookie.step, resends=head.resends, key=head.idempotency_key)
        except EpisodeFailed as failed:
            return self._replies.failed_call(failed.failure, cookie)
        next_cookie = cookie.at_step(step.number)
        # Until a caller has sent back a later cookie, only a cut connection tells its resend from a second call.
        if cookie.step == 0 < next_cookie.step and head.resends and post.connection:
            post.connection.doubt_if_cut(partial(episode.doubt, step.request))
        return output_reply(step.output, next_cookie)

    async def verify(self, post: Post) -> Response:
        body = read_verify(post.body)
        response = guard.response_in(body.fields)
        cookie = post.head.cookie
        if cookie is None:
            return await self._verify_without_cookie(body, response)
        receipt = guard.receipt_in(response, cookie)
        # After a verify of the model's own, it may have seeded another row, whose fingerprints the cookie now has.
        is_of_this_row = receipt is None or receipt.episode == cookie.episode
        if is_of_this_row and (refusal := guard.refusal_of(body.fields, cookie)):
            return refusal

        episode = self._client.episode(cookie.episode)
        echo = Echo(body, typed=cookie.typed)
        finished = cookie.at_stage(Stage.FINISHED)
        if cookie.stage is Stage.UNREACHABLE or unreachable_tag(cookie.episode).encode() in body.json:
            episode.give_up(self._unreachable)
            return self._replies.verdict(Verdict(failure=self._unreachable), echo, finished)
        scoring = episode.verify(
            last_reply(response),
            request=body.json,
            # A typed seed holds no prompt, so its tools can be checked only now.
            shown=self._tools_shown(Row(body.fields)) if cookie.typed else None,
            seen=cookie.step,
            transcript=transcript_of(response, body.json),
            receipt=receipt,
            resends=post.head.resends,
        )
        del body, response  # several times the size of the request, and scoring may take long
        return self._replies.verdict(await scoring, echo, finished)

    async def _verify_without_cookie(self, body: Body, response: Fields) -> Response:
        """Some of Gym's agents never seed, and `gym eval reverify` does not."""
        # The flow is unknown, but only the legacy one passes on Gym's own fields.
        echo = Echo(body, typed="_ng_task_index" not in body.fields)
        if self._options.mcp:  # so the transcript need not show the calls
            return self._replies.verdict(Verdict(failure=NO_COOKIE), echo, None)
        fields = {name: value for name, value in body.fields.items() if name != "response"}
        row = Row(fields, dumps(fields))
        cookie = guard.new_cookie(new_episode_id(), row, None).at_stage(Stage.FINISHED)
        calls = read_calls(response)
        verdict = await self._client.episode(cookie.episode).verify_without_seed(
            self._choice.name(),
            self._options.job,
            row,
            last_reply(response),
            request=body.json,
            calls=calls,
            has_stray_output=has_stray_output(response, calls),
        )
        return self._replies.verdict(verdict, echo, cookie)

    async def close_session(self, post: Post) -> Response:
        """In the legacy flow, the model's close looks like the trainer's."""
        fields = read_object(post.body).fields
        cookie = post.head.cookie
        if cookie and cookie.stage is not Stage.FINISHED and not cookie.typed:
            await self._close(cookie.episode, by_model=True)
        elif "episode_id" in fields and (named_episode := self._episode_named_by(fields)):
            await self._close(named_episode)
            if cookie and cookie.episode == named_episode:
                cookie = cookie.at_stage(Stage.FINISHED)
        elif cookie and cookie.stage is not Stage.FINISHED:
            raise guard.refused(422, "close_session", "A close names its resources_session_id and episode_id.")
        session = fields.get("resources_session_id")
        return reply(dumps({} if session is None else {"resources_session_id": session}), cookie)

    async def _close(self, episode_id: str, *, by_model: bool = False) -> None:
        """Never fails, which would cost the trainer a finished rollout. The link delivers the close later."""
        episode = self._client.episode(episode_id)
        if self._client.connected:
            with contextlib.suppress(EpisodeFailed):
                await episode.close(by_model=by_model)
        else:
            episode.give_up(by_model=by_model)

    async def aggregate_metrics(self, post: Post) -> Response:
        body = read_object(post.body)
        cookie = post.head.cookie
        if cookie is None or cookie.stage is Stage.FINISHED:  # else it may be the model's
            try:
                if servers_own := await self._client.aggregate(self._choice.name(), body.json):
                    return output_reply(servers_own, cookie)
            except EpisodeFailed as failed:
                if failed.failure.kind != Kind.BROKER_UNREACHABLE:
                    raise BadRequest(502, f"the Gym server gave no statistics: {failed.failure.reason}") from None
                log.warning("the broker is away, so /aggregate_metrics lacks any that its source adds: %s", failed)
        return reply(await aggregate(body.fields), cookie)

    def _episode_named_by(self, request: Fields) -> str | None:
        """The id of the episode that a typed seed or close names, the same through any facade."""
        session = request.get("resources_session_id")
        if session is None:
            return None
        episode = request.get("episode_id")
        if not (isinstance(session, str) and session and isinstance(episode, dict)):
            raise BadRequest(
                422, "a resources_session_id is a string, and comes with an episode_id {rollout_id, attempt}."
            )
        # By the bundle that was given, so that the id is the same before a choice and after.
        names = [self._options.job, self._options.bundle, session, episode.get("rollout_id"), episode.get("attempt", 0)]
        return hashlib.sha256(dumps(names)).hexdigest()[:32]

    def _tools_shown(self, row: Row) -> list[str] | None:
        shown = row.tool_names
        return None if self._options.mcp and not shown else shown  # with MCP, the model may list them itself
