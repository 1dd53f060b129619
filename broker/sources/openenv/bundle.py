"""An episode of a bundle that `agent_env.openenv.build_app` serves. It reads as it would from the bundle's folder."""

from dataclasses import replace

from broker.episodes import END_TURN, Answer, EpisodeFailed, Kind, Output, Task, Verdict
from broker.sources.forwarding.calls import ENDED, parse_response, raise_if_unreached, shallow_arguments, turn_output
from broker.sources.openenv.connection import OpenEnvConnection, tool_call
from broker.sources.openenv.observation import Observation
from broker.sources.protocol import BadArguments, Episode
from broker.sources.reward import Reward

_NO_REWARD = "the server's reward is NaN, or the task records no score."


class BundleEpisode(Episode):
    def __init__(self, connection: OpenEnvConnection, reward: Reward) -> None:
        self._connection = connection
        self._reward = reward
        self._system_prompt: str | None = None
        self._verdict: Verdict | None = None

    async def reset(self, task: Task) -> None:
        seen = await self._connection.reset({"split": task.split, "index": task.index})
        _raise_if_failed(seen, Kind.DEPLOY_FAILED)
        served = seen.metadata["task"]["name"]
        if served != task.task_id:
            raise EpisodeFailed(
                Kind.DEPLOY_FAILED,
                f'{task.place} was "{task.task_id}", and the server now has "{served}" there. '
                "Restart the broker, and export the rows again.",
            )
        self._system_prompt = seen.metadata.get("system_prompt")
        await self._list_tools(Kind.DEPLOY_FAILED)

    async def call(self, tool: str, arguments: bytes) -> Output:
        if self._verdict is not None:
            return ENDED
        if tool == END_TURN:
            return await self._end_turn(parse_response(arguments))
        seen = await self._connection.step(tool_call(tool, shallow_arguments(arguments)))
        _raise_if_failed(seen, Kind.ENVIRONMENT_ERROR)
        output = seen.output()
        raise_if_unreached(tool, output)
        return output

    async def score(self, answer: Answer) -> Verdict:
        reply = answer.reply
        while self._verdict is None:
            try:
                await self._end_turn(reply)
            except BadArguments:
                return Verdict.masked(Kind.TOO_LARGE, "the model's last reply cannot be sent to the server.")
            reply = ""
        return self._verdict

    async def close(self) -> None:
        await self._connection.close()

    async def _end_turn(self, response: str) -> Output:
        seen = await self._connection.step(tool_call(END_TURN, {"response": response}))
        _raise_if_failed(seen, Kind.SCORING_FAILED if "scores" in seen.metadata else Kind.ENVIRONMENT_ERROR)
        if seen.done:
            self._verdict = self._judge(seen)
            return ENDED
        turn = seen.fields["result"]
        changed = turn.get("system_prompt") != self._system_prompt
        self._system_prompt = turn.get("system_prompt")
        await self._list_tools(Kind.ENVIRONMENT_ERROR)
        return turn_output(turn["prompt"], self._system_prompt if changed else None)

    async def _list_tools(self, kind: Kind) -> None:
        self.tools, seen = await self._connection.list_tools_by_step()  # which this server does not count
        _raise_if_failed(seen, kind)

    def _judge(self, seen: Observation) -> Verdict:
        verdict = self._reward.verdict(seen.metadata.get("scores") or {})
        if self._reward.weights:
            return verdict
        if seen.reward is None:  # as OpenEnv sends NaN and the infinities
            return replace(Verdict.masked(Kind.SCORING_FAILED, _NO_REWARD), scores=verdict.scores)
        return Verdict(float(seen.reward), scores=verdict.scores)  # the server has a reward= of its own


def _raise_if_failed(seen: Observation, kind: Kind) -> None:
    if seen.metadata.get("status") == "error":
        raise EpisodeFailed(kind, str(seen.metadata.get("error")))
