"""Whose fault a call through AgentEnv's tool proxy was, whether the bundle is played here or by an OpenEnv server.

It imports neither AgentEnv nor httpx, which a host that only dials a server need not have.
"""

import re
from typing import Any

from broker.episodes import EpisodeFailed, Kind, Output
from broker.sources.protocol import BadArguments, parse_arguments

# Past about 200 levels, the libraries between us and the tool refuse a call in ways that look like a fault of theirs.
_MAX_NESTING = 100

# The proxy reports an environment that it cannot reach as a tool that ran and failed, in text that starts with the
# name of an httpx error or of its own. The two texts left out are a live environment's refusal of a call.
_UNREACHED = re.compile(
    r"error: ((Close|Connect|Decoding|HTTP|HTTPStatus|Network|Pool|Proxy|Read|Request|Transport|Write|\w*Protocol)"
    r"(Error|Timeout): |(TimeoutException|TooManyRedirects|UnsupportedProtocol): "
    r"|ToolSessionError: (?!tools/call( failed|: HTTP 413)))"
)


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
