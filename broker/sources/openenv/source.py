"""Learns from a server's Task API and its action schema what it serves, and starts episodes of the matching kind.

Opening needs no free session, so a worker can join while other workers keep the server full.
"""

import contextlib
import logging
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import orjson

from broker.episodes import BrokerError, Catalog, EpisodeFailed, Kind, Task
from broker.parsing import exact_json
from broker.parsing.values import as_name
from broker.sources.forwarding.upstream import Reply, Upstream
from broker.sources.openenv.actions import Actions
from broker.sources.openenv.bundle import BundleEpisode
from broker.sources.openenv.connection import OpenEnvConnection
from broker.sources.openenv.opening import Opening
from broker.sources.openenv.plain import COMBINERS, ActionEpisode, NoTools, PlainEpisode, PlainServer, ToolEpisode
from broker.sources.protocol import Episode, ServerDown, Source, SourceFull
from broker.sources.reward import Reward

log = logging.getLogger(__name__)

_BUNDLE_TASK_FIELDS = {"id", "name", "index", "prompt", "system_prompt", "agent"}
_NO_SUCH_ROUTE = (404, 405, 501)
_RAISED = 500


class OpenEnvSource(Source):
    def __init__(self, url: str, reward: str = "") -> None:
        self._upstream = Upstream(url)
        self._reward = reward
        self._plain = PlainServer(COMBINERS.get(reward, COMBINERS["sum"]))
        self._bundle_reward: Reward | None = None
        self._needs_a_probe = False

    async def open(self) -> Catalog:
        try:
            return await self._read_catalog()
        except EpisodeFailed as failed:
            raise ServerDown(
                f"no OpenEnv server answers: {failed.failure.reason} Start one, or fix the address. "
                "A Gym resources server is written gym+http://HOST:PORT."
            ) from failed
        finally:
            await self._upstream.close()  # opening may be all that the caller wants

    async def start(self, task: Task) -> Episode:
        opening = self._opening(task)
        if self._needs_a_probe:
            await self._probe(await OpenEnvConnection.dial(self._upstream), opening)
        connection = await OpenEnvConnection.dial(self._upstream)
        try:
            if self._bundle_reward is not None:
                played = BundleEpisode(connection, self._bundle_reward)
                await played.reset(task)
                return played
            plain = await self._plain_episode(connection)
            await plain.reset(opening)
            return plain
        except BaseException:
            await connection.abandon()
            raise

    async def close(self) -> None:
        await self._upstream.close()

    @property
    def _has_own_actions(self) -> bool:
        return self._plain.actions is not None and not self._plain.actions.are_mcp

    async def _plain_episode(self, connection: OpenEnvConnection) -> PlainEpisode:
        actions = self._plain.actions
        if actions is None or (actions.are_mcp and await _may_have_tools(actions, connection)):
            return ToolEpisode(connection, self._plain)
        return ActionEpisode(connection, self._plain)

    def _opening(self, task: Task) -> Opening:
        if task.row or not task.split:
            return Opening.of_row(task.row)
        # A listed prompt cannot hold the first observation, and actions show only the next.
        return Opening({"split": task.split, "index": task.index}, offers_observe=self._has_own_actions)

    async def _read_catalog(self) -> Catalog:
        splits = await self._list_tasks()
        listed = [(split, index, task) for split, tasks in splits.items() for index, task in enumerate(tasks)]
        if listed and all(isinstance(task, dict) and task.keys() >= _BUNDLE_TASK_FIELDS for *_, task in listed):
            self._bundle_reward = Reward.parse(self._reward)
            return Catalog([_bundle_task(*each) for each in listed])

        if self._reward and self._reward not in COMBINERS:
            raise BrokerError(
                f"{self._upstream.name} records no named scores, so --reward cannot be {self._reward!r}. "
                f"It can be: {', '.join(COMBINERS)}."
            )
        if listed and all(isinstance(task, dict) and isinstance(task.get("prompt"), str) for *_, task in listed):
            catalog = Catalog([_task(*each, id_field="id") for each in listed])
        else:
            catalog = Catalog([Task(split, index) for split, index, _ in listed], whole_rows=True)
        self._plain.actions = await self._read_actions()
        if not self._has_own_actions:
            self._needs_a_probe = True
            await self._probe_early(catalog.tasks[0] if catalog.tasks else Task("", 0))
        return catalog

    async def _read_actions(self) -> Actions | None:
        """None if the server has no schema, as when one of its classes has a field that JSON cannot describe."""
        reply = await self._upstream.request("/schema")
        if reply.status == _RAISED:
            return None
        match self._read(reply, "/schema"):
            case {"action": dict(schema)}:
                return Actions(schema)
        return None

    async def _probe_early(self, task: Task) -> None:
        """Refuses at once what can never be played. If this comes to nothing, the first start probes."""
        try:
            connection = await OpenEnvConnection.dial(self._upstream)
        except SourceFull:
            return
        try:
            await self._probe(connection, self._opening(task))
        except NoTools as failed:
            raise BrokerError(f"{self._upstream.name} cannot be played: {failed.failure.reason}") from failed
        except (SourceFull, EpisodeFailed) as error:  # a reset may need options that only a row has
            log.info("%s could not be probed: %s", self._upstream.name, error)

    async def _probe(self, connection: OpenEnvConnection, opening: Opening) -> None:
        """Starts an episode that no model plays, from which the listing learns, and closes the connection."""
        try:
            episode = await self._plain_episode(connection)
            await episode.reset(opening)
        finally:
            await connection.abandon()
        self._needs_a_probe = False

    async def _list_tasks(self) -> dict[str, list[Any]]:
        """Each split's tasks, or nothing from a server that has no Task API."""
        names = await self._ask("/list_environments")
        if not names:
            return {}
        base = f"/{quote(names[0], safe='')}"
        splits = {}
        for split in await self._ask(f"{base}/splits") or ():
            reply = await self._ask(f"{base}/tasks", orjson.dumps({"split": split["name"]}))
            if reply is None:
                return {}
            splits[split["name"]] = reply["tasks"]
        return splits

    async def _ask(self, path: str, body: bytes | None = None) -> Any:
        reply = await self._upstream.request(path, body)
        if reply.status == _RAISED:
            raise ServerDown(
                f"{self._upstream.name}{path} answered {reply}. The server could not make its environment, or that "
                "could not list its tasks. The server's log has the cause, such as a missing key or file."
            )
        return self._read(reply, path)

    def _read(self, reply: Reply, path: str) -> Any:
        if reply.status in _NO_SUCH_ROUTE:
            return None
        if reply.ok:
            with contextlib.suppress(ValueError):
                return exact_json.loads(reply.body)
        raise EpisodeFailed(Kind.DEPLOY_FAILED, f"{self._upstream.name}{path} answered {reply}.")


async def _may_have_tools(actions: Actions, connection: OpenEnvConnection) -> bool:
    """Actions that only look like tool calls, with no tools to be listed, are the environment's own."""
    if actions.can_list_tools:
        return True
    tools, _ = await connection.list_tools_by_rpc()
    return bool(tools)


def _task(split: str, index: int, listed: dict[str, Any], id_field: str) -> Task:
    task_id = as_name(listed.get(id_field)) or ""
    return Task(split, index, task_id, listed["prompt"] or "", listed.get("system_prompt") or "")


def _bundle_task(split: str, index: int, listed: dict[str, Any]) -> Task:
    """The Task API does not say which tasks share their tools, but one name is one task in every split."""
    task = _task(split, index, listed, id_field="name")
    return replace(task, toolset=task.task_id)
