"""What `gym-facade serve` can be told."""

from typing import Annotated

from pydantic import Field

from broker.client.options import DialOptions
from broker.console.options import Count, LogOptions, Name, Positive, option
from broker.episodes import DEFAULT_JOB, MAX_NAME_LENGTH


class FacadeOptions(LogOptions, DialOptions):
    bundle: Annotated[str, Field(max_length=MAX_NAME_LENGTH)] = option(
        "", "NAME", "the bundle to play (default: the broker's only one)"
    )
    job: Name = option(DEFAULT_JOB, "NAME", "the job whose share of the pool these rollouts use")
    host: Name = option("127.0.0.1", "H", "the address to listen on")
    port: Annotated[int, Field(ge=0, le=65535)] = option(7401, "P", "the port to listen on")
    workers: Positive = option(1, "N", "processes that share the port")
    # Half of Gym's default limit on connections to one host.
    max_held: Count = option(
        512, "N", "hang up on Gym's requests past this many that wait for a slot; 0 for only when short of descriptors"
    )
    masked_as_error: bool = option(False, "", "answer a masked episode with HTTP 502, for trainers that ignore masks")
    components: str = option("", "NAME,...", "give every reply just these reward components; the last takes the rest")
    mcp: bool = option(False, "", "also serve each episode's tools over MCP at /mcp")
    insecure: bool = option(False, "", "serve other hosts too, although the port takes no token")
