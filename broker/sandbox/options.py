"""What the sandboxes can be told. A worker gets these from its broker."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from broker.console.options import File, Options, Positive, Seconds, lower_case, option


class Limits(Options):
    sandbox_memory: Positive = option(2048, "MIB", "a container's memory, unless its task says otherwise")
    sandbox_disk: Positive = option(10240, "MIB", "what a container may write, unless its task says otherwise")
    sandbox_processes: Annotated[Positive, Field(ge=2)] = option(1024, "N", "a container's processes and threads")


class SandboxOptions(Limits):
    network: Annotated[Literal["public", "none"], lower_case] = option(
        "public", "NAME", "in our sandboxes: public lets episodes call other hosts, and none does not"
    )
    command_timeout: Seconds = option(180.0, "S", "kill a command of the model's shell that runs for this long")
    build_timeout: Seconds = option(3600.0, "S", "a build of an image that takes this long has failed")
    cache_size: Positive = option(51200, "MIB", "remove the images that were used longest ago past this size")
    layer_dir: File | None = option(
        None, "DIR", "containers' layers, on a local disk (default: $XDG_CACHE_HOME/episode-broker/layers)"
    )

    def sandbox_settings(self) -> dict[str, Any]:
        """Those that are not at their defaults."""
        return self.model_dump(mode="json", include=set(SandboxOptions.model_fields), exclude_defaults=True)

    def sandbox_json(self) -> str:
        """Empty if all are at their defaults."""
        return json.dumps(settings) if (settings := self.sandbox_settings()) else ""
