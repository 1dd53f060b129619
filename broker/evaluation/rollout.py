"""One rollout, played as Gym's agent plays it.

It ends with a turn that has no call, a turn that was cut off, or the last step's calls. In each case it is scored.
"""

import json
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import openai

from broker.client import Client, Episode
from broker.episodes import END_TURN, BrokerError, Catalog, EpisodeFailed, Task, Tool, Verdict
from broker.evaluation.model import Call, Server, Turn
from broker.evaluation.problems import ROLLOUT_INDEX, TASK_INDEX, Problem
from broker.parsing import exact_json
from broker.rows.first_observation import OBSERVE, observe_tool_among, prompt_showing
from broker.rows.messages import last_reply
from broker.rows.row import AGENTS_ENDING, PARAMS, Fields, Row
from broker.rows.writing import VERDICT_FIELDS, failure_marks, params_of, verdict_fields

Show = Callable[[str, str], None]
"""Given a speaker and the text."""

_SAMPLING = {"temperature": "temperature", "top_p": "top_p", "max_output_tokens": "max_tokens"}
"""A row's names, and a chat server's."""


@dataclass(frozen=True)
class Table:
    """What all rollouts share."""

    client: Client
    bundle: str
    catalog: Catalog
    server: Server
    max_steps: int
    sampling: Fields


class Rollout:
    def __init__(self, table: Table, connection: openai.AsyncOpenAI, problem: Problem, show: Show) -> None:
        self._table = table
        self._connection = connection
        self._problem = problem
        self._show = show
        self._items: list[Fields] = []
        self._input_tokens = 0
        self._output_tokens = 0
        self._cut_off_by = ""

    async def play(self, task_index: int, rollout_index: int) -> Fields:
        """Returns its line of the rollouts file."""
        table, problem = self._table, self._problem
        agent = {"type": "responses_api_agents", "name": f"{table.bundle}{AGENTS_ENDING}"}
        self._row = {"agent_ref": agent, **problem.fields, TASK_INDEX: task_index, ROLLOUT_INDEX: rollout_index}
        seed = self._row | {OBSERVE: True} if problem.is_observed else self._row
        task = problem.task
        async with table.client.play(
            table.bundle,
            task.split,
            task.index,
            task_id=task.task_id,
            task_digest=task.digest,
            row=exact_json.dumps(seed),
        ) as episode:
            try:
                await self._converse(episode, await self._first_tools(episode))
            except EpisodeFailed as failed:
                episode.give_up(failed.failure)
                result, verdict = self._result(), Verdict(failure=failed.failure)
            else:
                result = self._result()
                shown = Row(problem.fields).tool_names
                request = exact_json.dumps(result) if table.catalog.whole_rows else b""
                verdict = await episode.verify(last_reply(result["response"]), request=request, shown=shown)
        self._show(
            *(("masked", verdict.failure.reason) if verdict.failure else ("scored", f"reward {verdict.reward:g}"))
        )
        added = verdict_fields(verdict, episode.id, result.get("instance_config"))
        own = {name: result[name] for name in result.keys() - VERDICT_FIELDS}  # whatever the source has added
        return result | added | own | (failure_marks(added) if verdict.failure else {})

    async def _first_tools(self, episode: Episode) -> Sequence[Tool]:
        """Completes the row."""
        if PARAMS in self._row:
            return Row(self._row).tools
        task: Task = self._problem.task
        self._row[PARAMS] = params_of(task, ())
        tools = self._table.catalog.toolsets.get(task.toolset) or await episode.tools()
        if self._problem.is_observed:
            observe = observe_tool_among(tools)
            if observe is None:
                raise BrokerError("the source lists no tasks. Give its rows with --rows FILE.")
            task = replace(task, prompt=prompt_showing((await episode.call(observe.name)).text))
            tools = [tool for tool in tools if tool is not observe]
        self._row[PARAMS] = params_of(task, tools)
        return tools

    async def _converse(self, episode: Episode, tools: Sequence[Tool]) -> None:
        table = self._table
        params = self._row[PARAMS]
        sampling = {name: params[ours] for ours, name in _SAMPLING.items() if params.get(ours) is not None}
        messages: list[Fields] = [{"role": role, "content": text} for role, text in Row(self._row).messages]
        for message in messages:
            self._show(str(message["role"]), message["content"])
        offered = {tool.name: tool for tool in tools}  # the row has those of every turn, as an export's does
        for _ in range(table.max_steps):
            turn = await table.server.ask(self._connection, messages, tools, sampling | table.sampling)
            self._note(turn)
            if turn.is_cut_off or not turn.calls:
                self._cut_off_by = "max_output_tokens" if turn.is_cut_off else ""
                return
            messages.append(turn.message)
            for call in turn.calls:
                output = await _output_of(episode, call)
                self._show("tool", output)
                self._items.append({"type": "function_call_output", "call_id": call.id, "output": output})
                messages.append({"role": "tool", "tool_call_id": call.id, "content": output})
            if any(call.tool == END_TURN for call in turn.calls) and PARAMS not in self._problem.fields:
                tools = await episode.tools()
                offered |= {tool.name: tool for tool in tools}
                params["tools"] = params_of(self._problem.task, list(offered.values()))["tools"]
        self._cut_off_by = "max_steps"

    def _note(self, turn: Turn) -> None:
        self._input_tokens += turn.input_tokens
        self._output_tokens += turn.output_tokens
        name = secrets.token_hex(8)
        if turn.reasoning:
            self._show("thinks", turn.reasoning)
            summary = [{"type": "summary_text", "text": turn.reasoning}]
            self._items.append({"type": "reasoning", "id": f"rs_{name}", "summary": summary})
        if turn.text or not (turn.calls or turn.reasoning):
            self._show("model", turn.text)
            content = [{"type": "output_text", "text": turn.text, "annotations": []}]
            message = {"type": "message", "id": f"msg_{name}", "role": "assistant", "status": "completed"}
            self._items.append(message | {"content": content})
        for call in turn.calls:
            self._show("model", f"{call.tool}({call.arguments})")
            self._items.append(
                {"type": "function_call", "call_id": call.id, "name": call.tool, "arguments": call.arguments}
            )

    def _result(self) -> Fields:
        usage = {
            "input_tokens": self._input_tokens,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": self._input_tokens + self._output_tokens,
        }
        response = {
            "id": f"resp_{secrets.token_hex(8)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._table.server.model,
            "status": "incomplete" if self._cut_off_by else "completed",
            "incomplete_details": {"reason": self._cut_off_by} if self._cut_off_by == "max_output_tokens" else None,
            "output": self._items,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": usage,
        }
        return self._row | {"response": response}


async def _output_of(episode: Episode, call: Call) -> str:
    try:
        json.loads(call.arguments)
    except (ValueError, RecursionError) as error:
        return json.dumps({"error": f"Invalid tool call arguments: {error!r}"})
    return (await episode.call(call.tool, call.arguments.encode())).text
