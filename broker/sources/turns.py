"""The `end_turn` tool and its answers, which read the same whichever source plays the bundle."""

from broker.episodes import END_TURN, Output, Tool
from broker.sources.protocol import BadArguments, parse_arguments

# The model is shown what `agent_env.openenv` shows it, so rows are the same from either source.
END_TURN_TOOL = Tool(
    END_TURN,
    "End your turn with your reply. The episode goes on to your next turn, or ends and is scored.",
    {"type": "object", "properties": {"response": {"type": "string", "description": "Your reply."}}},
)

ENDED = Output("The episode has ended. No turn is left, so call no more tools.", done=True)


def turn_output(prompt: str, system_prompt: str | None = None) -> Output:
    """The next turn's prompt. Give `system_prompt` only if it has changed, since the model has seen the last one."""
    return Output(f"{system_prompt}\n\n{prompt}" if system_prompt else prompt)


def parse_response(arguments: bytes) -> str:
    """The reply in the arguments of an `end_turn` call."""
    response = parse_arguments(arguments).get("response")
    if not isinstance(response, str | None):
        raise BadArguments('"response" must be a string.')
    return response or ""
