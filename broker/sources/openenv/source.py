"""Learns from a server's Task API what it serves, and starts episodes of the matching kind.

Opening needs no free session, so a worker can join while other workers keep the server full.
"""

import contextlib
import logging
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import orjson

from broker import exact_json
from broker.episodes import BrokerError, Catalog, EpisodeFailed, Kind, Task
from broker.sources.openenv.bundle import BundleEpisode
from broker.sources.openenv.connection import OpenEnvConnection
from broker.sources.openenv.plain import COMBINERS, NoTools, PlainEpisode
from broker.sources.protocol import Episode, ServerDown, Source, SourceFull
from broker.sources.reward import Reward
from broker.sources.rows import Row
from broker.sources.upstream import Upstream
from broker.values import as_name

log = logging.getLogger(__name__)

_BUNDLE_TASK_FIELDS = {"id", "name", "index", "prompt", "system_prompt", "agent"}
_NO_TASK_API = (404, 405, 501)


class OpenEnvSource(Source):
    def __init__(self, url: str, reward: str = "") -> None:
        self._upstream = Upstream(url)
        self._reward = reward
        self._combine = COMBINERS.get(reward, COMBINERS["sum"])
        self._bundle_reward: Reward | None = None

    async def open(self) -> Catalog:
        try:
            return await self._read_catalog()
        except EpisodeFailed as failed:
            raise ServerDown(
                f"no OpenEnv server answers: {failed.failure.reason} Start one, or fix the address. "
                "A Gym resources server is written gym+http://HOST:PORT."
            ) from failed
        finally:
            await self._upstream.close()

    async def start(self, task: Task) -> Episode:
        options = _reset_options(task)
        connection = await OpenEnvConnection.dial(self._upstream)
        try:
            if self._bundle_reward is not None:
                played = BundleEpisode(connection, self._bundle_reward)
                await played.reset(task)
                return played
            plain = PlainEpisode(connection, self._combine)
            await plain.reset(options)
            return plain
        except BaseException:
            await connection.abandon()
            raise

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
            catalog = Catalog(whole_rows=True)
        await self._probe(catalog.tasks[0] if catalog.tasks else Task("", 0))
        return catalog

    async def _probe(self, task: Task) -> None:
        """Refuses early what can never be played. Each start checks the same, so a probe may come to nothing."""
        try:
            connection = await OpenEnvConnection.dial(self._upstream)
        except SourceFull:
            return
        try:
            await PlainEpisode(connection, self._combine).reset(_reset_options(task))
        except NoTools as failed:
            raise BrokerError(f"{self._upstream.name} cannot be played: {failed.failure.reason}") from failed
        except (SourceFull, EpisodeFailed) as error:  # a reset may need options that only a row has
            log.info("%s could not be probed: %s", self._upstream.name, error)
        finally:
            await connection.abandon()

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
        if reply.status in _NO_TASK_API:
            return None
        if reply.ok:
            with contextlib.suppress(ValueError):
                return exact_json.loads(reply.body)
        raise EpisodeFailed(Kind.DEPLOY_FAILED, f"{self._upstream.name}{path} answered {reply}.")


def _task(split: str, index: int, listed: dict[str, Any], id_field: str) -> Task:
    task_id = as_name(listed.get(id_field)) or ""
    return Task(split, index, task_id, listed["prompt"] or "", listed.get("system_prompt") or "")


def _bundle_task(split: str, index: int, listed: dict[str, Any]) -> Task:
    """The Task API does not say which tasks share their tools, but one name is one task in every split."""
    task = _task(split, index, listed, id_field="name")
    return replace(task, toolset=task.task_id)


def _reset_options(task: Task) -> dict[str, Any]:
    if task.split and not task.row:
        return {"split": task.split, "index": task.index}
    options = Row.parse(task.row).data.get("reset")
    if options is None:
        return {}
    if not isinstance(options, dict):
        raise EpisodeFailed(Kind.BAD_ROW, 'the row\'s "reset" must be an object of arguments for the reset.')
    return _without_nulls(options)


def _without_nulls(options: dict[str, Any]) -> dict[str, Any]:
    """`datasets` and pandas give each row the keys of all rows, and a null would replace the reset's default."""
    given = {name: value for name, value in options.items() if value is not None}
    return {name: _without_nulls(value) if isinstance(value, dict) else value for name, value in given.items()}
