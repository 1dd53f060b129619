"""`episode-broker build`: builds a source's images ahead of time, for hosts that share this one's cache too."""

import argparse
import asyncio
import tempfile
from pathlib import Path
from typing import Annotated, Literal

from broker.console.logs import start_logging
from broker.console.options import File, LogOptions, lower_case, option, read_options
from broker.console.text import printable
from broker.episodes import BrokerError
from broker.sandbox.cache import images_folder
from broker.sandbox.container.image import load_archive
from broker.sandbox.options import SandboxOptions
from broker.settings.reading import checked_source
from broker.sources.protocol import Sandboxed
from broker.sources.spec import SourceSpec


class BuildOptions(SandboxOptions):
    sandbox: Annotated[Literal["container", "fork"], lower_case] = option("container", "NAME", "container or fork")
    reward: str = option("", "STEP", "as for `serve`, where a task has several scores")
    load: File | None = option(None, "FILE", "first take in a base image that `docker save` has written")


def run(arguments: argparse.Namespace) -> None:
    options = read_options(BuildOptions, arguments)
    if not (arguments.source or options.load):
        raise BrokerError("there is nothing to build. Give a SOURCE, or --load.")
    start_logging(LogOptions(log_level="error"))
    if options.load:
        asyncio.run(load_archive(options.load, options))
        print(printable(f"loaded {options.load}"))
    if arguments.source:
        source = checked_source(arguments.source, Path())
        spec = SourceSpec(source, options.sandbox, options.reward, sandbox_options=options.sandbox_json())
        asyncio.run(_build(spec))
        print(printable(f"its images are built, and kept in {images_folder()}"))


async def _build(spec: SourceSpec) -> None:
    with tempfile.TemporaryDirectory(prefix="episode-broker-") as scratch:
        source = spec.load(Path(scratch))
        if not isinstance(source, Sandboxed):
            raise BrokerError(f'"{spec.source}" has no images to build. Give a source that plays in our sandboxes.')
        await source.open()
        try:
            await source.share_images()
        finally:
            await source.close()
