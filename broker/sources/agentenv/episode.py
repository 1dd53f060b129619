"""An AgentEnv run as an episode. It tells the model's mistakes from the environment's, which AgentEnv does not."""

from broker.episodes import END_TURN, Answer, EpisodeFailed, Kind, Output, Verdict
from broker.sources.agentenv.run import Run, Turn
from broker.sources.forwarding.calls import (
    END_TURN_TOOL,
    ENDED,
    parse_response,
    raise_if_unreached,
    shallow_arguments,
    turn_output,
)
from broker.sources.protocol import Episode
from broker.sources.reward import Reward


class AgentEnvEpisode(Episode):
    def __init__(self, run: Run, reward: Reward) -> None:
        self._run = run
        self._reward = reward
        self._turn: Turn | None = None

    async def begin(self) -> None:
        await self._run.start()
        try:
            if await self._open_next_turn() is None:
                raise EpisodeFailed(Kind.DEPLOY_FAILED, "the run ended before the model's first turn.")
        except EpisodeFailed as failed:
            if failed.failure.kind == Kind.LOST:
                raise EpisodeFailed(Kind.DEPLOY_FAILED, failed.failure.reason) from failed
            raise

    async def call(self, tool: str, arguments: bytes) -> Output:
        turn = self._turn
        if turn is None:
            return ENDED
        if tool == END_TURN:
            following = await self._end(turn, parse_response(arguments))
            if following is None:
                return ENDED
            changed = following.system_prompt != turn.system_prompt
            return turn_output(following.prompt, following.system_prompt if changed else None)
        if all(tool != offered.name for offered in self.tools):
            return Output.unknown_tool(tool)
        try:
            output = await turn.call(tool, shallow_arguments(arguments))
            raise_if_unreached(tool, output)
        except EpisodeFailed:
            await self._run.raise_if_ended()
            raise
        if output.is_error:
            await self._run.check_alive()
        return output

    async def score(self, answer: Answer) -> Verdict:
        reply = answer.reply
        while self._turn is not None:
            await self._end(self._turn, reply)
            reply = ""
        return self._reward.verdict(self._run.scores())

    async def close(self) -> None:
        await self._run.close()

    async def _end(self, turn: Turn, reply: str) -> Turn | None:
        # Later steps would fail on a dead environment too, but under another name, and replay would not rescue it.
        await self._run.check_alive()
        await turn.end(reply)
        return await self._open_next_turn()

    async def _open_next_turn(self) -> Turn | None:
        turn = await self._run.next_turn()
        self._turn = turn
        if turn is None:
            return None
        try:
            offered = await turn.list_tools()
        except EpisodeFailed:
            await self._run.check_alive()
            raise
        if any(tool.name == END_TURN for tool in offered):
            raise EpisodeFailed(Kind.ENVIRONMENT_ERROR, f'the environment has a tool named "{END_TURN}". Rename it.')
        self.tools = [*offered, END_TURN_TOOL]
        return turn
