"""Sends a resources server what Gym's agents and its collector send, and keeps every answer."""

import asyncio
import io
import itertools
import json
from typing import NamedTuple

import orjson
from nemo_gym.openai_utils import NeMoGymResponseCreateParamsNonStreaming as Params

from tests.gym_sweep.scripts import PARAMS, message
from tests.stack import gym_session

ANSWER_SECONDS = 60

_FAILED_BEHIND_A_TOOL = '"Hit an exception in '


class Manner(NamedTuple):
    """How a kind of agent drives its resources server."""

    seeds: bool = True
    calls: str = "http"
    """Or "mcp", or "" if the model's calls never reach the server."""
    adds: tuple = ()
    """Fields of the verify that are not the row's."""
    turns: int = 1
    """How often it verifies, if the server asks for a correction."""


MANNERS = {
    "simple_agent": Manner(),
    "browsecomp_agent": Manner(),
    "cvdp_agent": Manner(),
    "finance_agent": Manner(),
    "gdp_pdf_agent": Manner(),
    "labbench2_vlm_agent": Manner(),
    "claude_code_agent": Manner(calls="mcp"),
    "critpt_agent": Manner(calls=""),
    "non_executing_simple_agent": Manner(calls=""),
    "speed_bench_agent": Manner(calls=""),
    "stirrup_agent": Manner(calls=""),
    "proof_refinement_agent": Manner(calls="", turns=2),
    "harness_exa_search": Manner(seeds=False, calls=""),
    "tool_simulation_agent": Manner(seeds=False, calls=""),
    "scicode_agent": Manner(seeds=False, calls="", adds=("solutions",)),
}


class Played(NamedTuple):
    rollouts: list
    metrics: dict


class Rollout:
    def __init__(self, session, url, manner, row):
        self._session = session
        self._url = url
        self._manner = manner
        self._cookies = {}
        self._mcp = None
        self._has_tool_outputs = False
        self.row = row
        self.calls = []
        self.verifies = []
        self.failure = ""
        """Why Gym's agent would have raised."""

    @property
    def cause_to_mask(self):
        """What it met that we mask on purpose, and that a server scores when it is played directly."""
        if len(self.verifies) > 1:
            return "a second verify in one session"
        if self._has_tool_outputs and not self._manner.seeds:
            return "tool outputs in a verify with no seed, which look like a lost cookie"
        if any(call["output"].startswith(_FAILED_BEHIND_A_TOOL) for call in self.calls):
            return "a failure behind a tool"
        return ""

    async def play(self, script):
        if self._manner.seeds:
            status, seeded = await self._post("seed_session", self.row)
            if status != 200:
                self.failure = f"/seed_session answered {status}: {seeded[:200]}"
                return self
            self._mcp = (orjson.loads(seeded) or {}).get("mcp")
        output = await self._act(script.response["output"])
        self._has_tool_outputs = any(item.get("type") == "function_call_output" for item in output)
        added = {name: script.recording.get(name) for name in self._manner.adds}
        await self._verify(added | {"response": script.response | {"output": output}})
        for turn in range(1, self._manner.turns):
            if self.verifies and self.verifies[-1].get("needs_correction"):
                correction = script.response | {"output": [message(f"Correction {turn}.")]}
                await self._verify({"response": correction, "turn_index": turn})
        return self

    async def _act(self, items):
        """Makes the model's calls. Gives its items, with this server's outputs in place of any recorded ones."""
        if not self._manner.calls:
            return items
        transcript = []
        for item in items:
            if item.get("type") != "function_call_output":
                transcript.append(item)
            if item.get("type") == "function_call":
                output = await self._call(item["name"], item["arguments"])
                transcript.append({"type": "function_call_output", "call_id": item["call_id"], "output": output})
        return transcript

    async def _call(self, tool, arguments):
        try:
            parsed = json.loads(arguments)
        except ValueError:
            return "Invalid tool call arguments."  # the agent's own answer
        if self._manner.calls == "mcp":
            status, output = await self._call_over_mcp(tool.rpartition("__")[2], parsed)
        else:
            status, output = await self._post(tool, parsed)
        self.calls.append({"tool": tool, "status": status, "output": output})
        return output

    async def _call_over_mcp(self, tool, arguments):
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
        headers = {"Accept": "application/json, text/event-stream"} | self._mcp["headers"]
        _, text = await self._post(self._mcp["url_path"].lstrip("/"), request, headers)
        reply = orjson.loads(text)
        if "error" in reply:
            return "refused", reply["error"]["message"]
        output = "\n".join(block["text"] for block in reply["result"]["content"])
        return "failed" if reply["result"].get("isError") else "completed", output

    async def _verify(self, fields):
        status, text = await self._post("verify", self.row | fields)
        if status == 200:
            self.verifies.append(orjson.loads(text))
        else:
            self.failure = f"/verify answered {status}: {text[:200]}"

    async def _post(self, path, body, headers=None):
        status, text, cookies = await post(self._session, f"{self._url}/{path}", body, self._cookies, headers)
        self._cookies |= cookies
        return status, text


async def play(url, groups, manners):
    """Each group of scripts in each manner, in turn."""
    rollouts = []
    async with gym_session() as session:
        for task, (manner, scripts) in enumerate(itertools.product(manners, groups)):
            group = []
            for sibling, script in enumerate(scripts):
                row = _as_sent(script.row) | {"_ng_task_index": task, "_ng_rollout_index": sibling}
                group.append(Rollout(session, url, manner, row).play(script))
            rollouts += await asyncio.gather(*group)
        return Played(rollouts, await _aggregate(session, url, rollouts))


async def post(session, url, body, cookies=None, headers=None):
    data = io.BytesIO(orjson.dumps(body))
    headers = {"Content-Type": "application/json"} | (headers or {})
    async with asyncio.timeout(ANSWER_SECONDS), session.post(url, data=data, cookies=cookies, headers=headers) as reply:
        return reply.status, await reply.text(), {name: morsel.value for name, morsel in reply.cookies.items()}


def _as_sent(row):
    """An agent parses the row, which fills in the prompt's defaults."""
    return row | {PARAMS: Params.model_validate(row[PARAMS]).model_dump(mode="json")}


async def _aggregate(session, url, rollouts):
    results = [_collected(each) for each in rollouts if not (each.failure or each.cause_to_mask)]
    results = [result for result in results if not result.get("_ng_failure_class")]  # those go to a file of failures
    if not results:
        return {}
    status, text, _ = await post(session, f"{url}/aggregate_metrics", {"verify_responses": results})
    return orjson.loads(text) if status == 200 else {"failed": True}


def _collected(rollout):
    """A rollout's result as Gym's collector passes it on: with its indices, and without its transcript."""
    result = rollout.verifies[-1]
    kept = {name: value for name, value in result.items() if name not in (PARAMS, "response")}
    if usage := (result.get("response") or {}).get("usage"):
        kept["response"] = {"usage": usage}
    return kept | {name: rollout.row[name] for name in ("_ng_task_index", "_ng_rollout_index")}
