"""The rewards that the scripted policy earns straight through AgentEnv's episode API, to hold the broker's against.

`python -m examples.reference [TASK...]` prints them as JSON.
"""

import argparse
import asyncio
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from agent_env.bundle import BundleKind, parse_bundle, prepare_bundle
from agent_env.store.routing import namespace_routing
from agent_env.task import EpisodeSpec, Task

from examples.policy import Step, next_action
from examples.stock import WORKSHOP, stock_agentenv

AT_ONCE = 16  # a stock episode spends most of its time waiting for a poll


async def play(task: Task) -> dict[str, float]:
    """Every score of one episode."""
    spec = EpisodeSpec.from_task(task)
    history: list[Step] = []
    episode = await spec.start(sandbox="local")
    try:
        turn = await episode.next_turn()
        while turn is not None:
            async with turn.tools() as tools:
                while not isinstance(action := next_action(spec.prompts[0][0], history), str):
                    if action.tool == "end_turn":
                        break
                    history.append(Step(*action, (await tools.call(*action)).text))
            reply = action if isinstance(action, str) else action.arguments["response"]
            await turn.end(reply)
            turn = await episode.next_turn()
            history.append(Step("end_turn", {"response": reply}, turn.prompt if turn else ""))
        return await episode.result()
    finally:
        await episode.abandon("the reference is done")


def rewards(names: Sequence[str] = (), step: str = "value") -> dict[str, float]:
    """The score at `step` of each named task, or of all. It sets AgentEnv up, so call it once in a process."""

    async def play_all(tasks):
        room = asyncio.Semaphore(AT_ONCE)

        async def one(entry, task):
            async with room:
                return entry.name, (await play(task))[step]

        return dict(await asyncio.gather(*(one(entry, task) for entry, task in tasks)))

    with stock_agentenv(WORKSHOP), namespace_routing():
        names = names or [entry.name for entry in parse_bundle(WORKSHOP).entries if entry.kind is BundleKind.TASK]
        return asyncio.run(play_all(prepare_bundle(WORKSHOP, tasks=names, sandbox="local", played=True).tasks))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help="a task's id, such as day-07 (default: all)")
    parser.add_argument("--reward", default="value", help="the step whose score is printed")
    options = parser.parse_args()
    with redirect_stdout(sys.stderr):  # AgentEnv's servers log a request there now and then
        earned = rewards(options.tasks, options.reward)
    print(json.dumps(earned, indent=2))
