"""Rows made from what a broker serves, and rollouts in Gym's typed flow."""

import secrets

from broker.client import Client
from tests.stack import Rollout

PARAMS = "responses_create_params"


async def rows_of(broker, bundle="", split="all"):
    """A row for each task, which shows the tools of the first task's first turn."""
    async with Client(broker.address) as client:
        _, catalog = await client.describe(bundle)
        async with client.play(bundle, split, 0) as episode:
            tools = [
                {"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.parameters}
                for tool in await episode.tools()
            ]
    return [
        {PARAMS: {"input": [{"role": "user", "content": task.prompt}], "tools": tools}}
        | {"split": split, "index": task.index, "task_id": task.task_id}
        for task in catalog.tasks
        if task.split == split
    ]


def without_tool(row, name):
    return row | {PARAMS: row[PARAMS] | {"tools": [tool for tool in row[PARAMS]["tools"] if tool["name"] != name]}}


class TypedRollout(Rollout):
    """Its seed has no prompt or tools. Rollouts with one `name` are attempts at one session."""

    def __init__(self, session, url, row=None, *, name=None, attempt=0):
        super().__init__(session, url, row)
        name = name or secrets.token_hex(8)
        self.close_request = {"resources_session_id": name, "episode_id": {"rollout_id": name, "attempt": attempt}}
        self.seed_request = self.close_request | {
            "task_id": {"taskset": "tests", "task_id": self.row.get("task_id", "0")},
            "task_data": {key: value for key, value in self.row.items() if key != PARAMS},
        }

    async def try_seed(self, **options):
        return await self.post("seed_session", self.seed_request, **options)

    async def seed(self, **options):
        reply = await self.try_seed(**options)
        assert reply.status == 200, reply
        return self

    async def close(self, **options):
        reply = await self.post("close_session", self.close_request, **options)
        assert reply.status == 200, reply
        return reply.json
