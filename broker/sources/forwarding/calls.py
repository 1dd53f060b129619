"""The turns and tool calls of a bundle, which read the same whether it is played here or by an OpenEnv server.

It imports neither AgentEnv nor httpx, which a host that only dials a server need not have.
"""

import re
from typing import Any

from broker.episodes import END_TURN, EpisodeFailed, Kind, Output, Tool
from broker.sources.protocol import BadArguments, parse_arguments

# The model is shown what `agent_env.openenv` shows it, so rows are the same from either source.
END_TURN_TOOL = Tool(
    END_TURN,
    "End your turn with your reply. The episode goes on to your next turn, or ends and is scored.",
    {"type": "object", "properties": {"response": {"type": "string", "description": "Your reply."}}},
)

ENDED = Output("The episode has ended. No turn is left, so call no more tools.", done=True)

# Past about 200 levels, the libraries between us and the tool refuse a call in ways that look like a fault of theirs.
_MAX_NESTING = 100

# The proxy reports an environment that it cannot reach as a tool that ran and failed, in text that starts with the
# name of an httpx error or of its own. The two texts left out are a live environment's refusal of a call.
_UNREACHED = re.compile(
    r"error: ((Close|Connect|Decoding|HTTP|HTTPStatus|Network|Pool|Proxy|Read|Request|Transport|Write|\w*Protocol)"
    r"(Error|Timeout): |(TimeoutException|TooManyRedirects|UnsupportedProtocol): "
    r"|ToolSessionError: (?!tools/call( failed|: HTTP 413)))"
)


def turn_output(prompt: str, system_prompt: str | None = None) -> Output:
    """The next turn's prompt. Give `system_prompt` only if it has changed, since the model has seen the last one."""
    return Output(f"{system_prompt}\n\n{prompt}" if system_prompt else prompt)


def parse_response(arguments: bytes) -> str:
    """The reply in the arguments of an `end_turn` call."""
    response = parse_arguments(arguments).get("response")
    if not isinstance(response, str | None):
        raise BadArguments('"response" must be a string.')
    return response or ""


def shallow_arguments(arguments: bytes) -> dict[str, Any]:
    """`parse_arguments`, which also refuses what is too deep to reach the tool."""
    parsed = parse_arguments(arguments)
    level: list[Any] = [parsed]
    for _ in range(_MAX_NESTING):
        values = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        level = [value for value in values if isinstance(value, dict | list)]
        if not level:
            return parsed
    raise BadArguments(f"The arguments are nested more than {_MAX_NESTING} deep.")


def raise_if_unreached(tool: str, output: Output) -> None:
    if output.is_error and _UNREACHED.match(output.text):
        raise EpisodeFailed(Kind.LOST, f'the call to "{tool}" failed: {output.text.removeprefix("error: ")}')
