"""The answers to a tool call that Gym itself gives when it fails, and that no tool has written.

Only an answer's start counts. A tool's own exception may repeat the model's words, but its class's name comes first.
"""

from broker.episodes import Kind, Output
from broker.sources.upstream import Reply

GATEWAY = (502, 503, 504)

_OVER_HTTP = {
    b'"Request was cancelled"': Kind.LOST,
    b'"An unknown error occurred"': Kind.ENVIRONMENT_ERROR,
    b'"Hit an exception in ': Kind.ENVIRONMENT_ERROR,  # a server that the tool called, such as a model
}


def over_http(reply: Reply) -> Kind | None:
    if reply.status != 500:
        return None
    return next((kind for start, kind in _OVER_HTTP.items() if reply.body.startswith(start)), None)


def over_mcp(tool: str, output: Output) -> Kind | None:
    if not output.is_error:
        return None
    starts = {f"HTTP {status} from POST /{tool}: ": Kind.LOST for status in GATEWAY}
    starts["Invalid Gym MCP session token."] = Kind.LOST
    starts[f"HTTP 500 from POST /{tool}: Hit an exception calling an inner server: "] = Kind.ENVIRONMENT_ERROR
    return next((kind for start, kind in starts.items() if output.text.startswith(start)), None)
