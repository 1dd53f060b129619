"""Joins TRL's `GRPOTrainer` to a facade. Copy this file: it needs only aiohttp, and knows no task or model.

    GRPOTrainer(
        model,
        train_dataset=Dataset.from_dict({"prompt": as_prompts(rows)}),
        rollout_func=lambda prompts, trainer: play_batch(url, YourPolicy(trainer.model), prompts, max_turns=20),
        reward_funcs=facade_reward,
    )

Run the facade with `--max-held 0`. Each rollout goes at its own pace, so a batch may be larger than the pool.
A masked rollout gets the reward None, which keeps it out of its group's baseline, and an `env_mask` of zeros, which
keeps it out of the loss.
"""

import asyncio
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol
from urllib.parse import quote

import aiohttp

Json = dict[str, Any]


@dataclass(frozen=True)
class Call:
    tool: str
    arguments: str
    """JSON, as the model wrote it."""


@dataclass(frozen=True)
class Turn:
    tokens: list[int]
    logprobs: list[float]
    action: Call | str
    """A call, or the reply that ends the rollout."""


class Policy(Protocol):
    """Your model, and its chat format."""

    def encode_prompt(self, row: Json) -> list[int]: ...

    def encode_output(self, output: str) -> list[int]: ...

    async def next_turn(self, tokens: Sequence[int], place: int) -> Turn:
        """Samples what follows `tokens`. Seed it by `place`, the rollout's in its batch, for a repeatable run."""


@dataclass
class _Rollout:
    prompt: list[int]
    completion: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    in_loss: list[int] = field(default_factory=list)
    reward: float | None = None
    failure: str | None = None

    def add_turn(self, turn: Turn) -> None:
        self.completion += turn.tokens
        self.logprobs += turn.logprobs
        self.in_loss += [1] * len(turn.tokens)

    def add_output(self, tokens: list[int]) -> None:
        self.completion += tokens
        self.logprobs += [0.0] * len(tokens)
        self.in_loss += [0] * len(tokens)

    def add_verdict(self, verdict: Json) -> None:
        if verdict["mask_sample"]:
            self.failure = f"{verdict['failure_kind']}: {verdict['failure_reason']}"
            self.in_loss = [0] * len(self.completion)
        else:
            self.reward = verdict["reward"]


def as_prompts(rows: Iterable[Json]) -> list[str]:
    """TRL gives a `rollout_func` no column but the prompt, so each prompt is a whole row."""
    return [json.dumps(row) for row in rows]


def play_batch(url: str, policy: Policy, prompts: Sequence[str], *, max_turns: int) -> dict[str, list[Any]]:
    """Plays a rollout for each prompt, and returns what a `rollout_func` must."""
    rollouts = asyncio.run(_play_all(url, policy, prompts, max_turns))
    return {
        "prompt_ids": [rollout.prompt for rollout in rollouts],
        "completion_ids": [rollout.completion for rollout in rollouts],
        "logprobs": [rollout.logprobs for rollout in rollouts],
        "env_mask": [rollout.in_loss for rollout in rollouts],
        "reward": [rollout.reward for rollout in rollouts],
        "failure": [rollout.failure for rollout in rollouts],
    }


def facade_reward(reward: list[float | None], **_: object) -> list[float | None]:
    """TRL passes on the further keys of `play_batch`."""
    return reward


async def _play_all(url: str, policy: Policy, prompts: Sequence[str], max_turns: int) -> list[_Rollout]:
    async def play(place: int, prompt: str) -> _Rollout:
        jar = aiohttp.CookieJar(unsafe=True)  # the cookie names the episode, so no jar is shared
        no_timeout = aiohttp.ClientTimeout()  # the first call waits for a slot
        async with aiohttp.ClientSession(url, cookie_jar=jar, timeout=no_timeout) as http:
            try:
                return await _play(http, policy, json.loads(prompt), place, max_turns)
            except BaseException:
                with suppress(aiohttp.ClientError):
                    await _post(http, "/close_session", {})  # frees the slot
                raise

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(play(place, prompt)) for place, prompt in enumerate(prompts)]
    return [task.result() for task in tasks]


async def _play(http: aiohttp.ClientSession, policy: Policy, row: Json, place: int, max_turns: int) -> _Rollout:
    await _post(http, "/seed_session", row)
    rollout = _Rollout(policy.encode_prompt(row))
    transcript: list[Json] = []
    for number in range(max_turns):
        turn = await policy.next_turn(rollout.prompt + rollout.completion, place)
        rollout.add_turn(turn)
        if isinstance(turn.action, str):
            content = [{"type": "output_text", "text": turn.action, "annotations": []}]
            transcript.append({"type": "message", "role": "assistant", "content": content})
            break
        call = turn.action
        output = await _call(http, call)
        rollout.add_output(policy.encode_output(output))
        transcript += [
            {"type": "function_call", "call_id": str(number), "name": call.tool, "arguments": call.arguments},
            {"type": "function_call_output", "call_id": str(number), "output": output},
        ]
    rollout.add_verdict(await _post(http, "/verify", row | {"response": {"output": transcript}}))
    return rollout


async def _call(http: aiohttp.ClientSession, call: Call) -> str:
    """The model reads the reply whatever its status, since its own mistakes come back as errors."""
    headers = {"Content-Type": "application/json"}
    async with http.post(f"/{quote(call.tool, safe='')}", data=call.arguments, headers=headers) as reply:
        return await reply.text()


async def _post(http: aiohttp.ClientSession, route: str, body: Json) -> Any:
    async with http.post(route, json=body, raise_for_status=True) as reply:
        return await reply.json()
