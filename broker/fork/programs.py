"""Runs uv and the other programs of a build. Their output is logged as it comes, and cancelling ends them."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping
from pathlib import Path

from uv import find_uv_bin

from broker.console.logs import opening_log
from broker.console.variables import ENV_PREFIX

# A package's build runs its own code, which must not see our tokens. The rest is meant for the user's own project.
_WITHHELD = (ENV_PREFIX, "PYTHON", "VIRTUAL_ENV", "UV_CONSTRAINT", "UV_BUILD_CONSTRAINT", "UV_OVERRIDE")
_MOST_SAID = 600


class ProgramFailed(Exception):
    """The message is the end of its output, on one line."""


async def uv(*arguments: object, folder: Path | None = None, variables: Mapping[str, str] | None = None) -> str:
    """The user's own settings for uv hold, such as a package mirror."""
    return await run(find_uv_bin(), "--color=never", *arguments, folder=folder, variables=variables)


async def run(*words: object, folder: Path | None = None, variables: Mapping[str, str] | None = None) -> str:
    """Returns its last line of output."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD)}
    process = await asyncio.create_subprocess_exec(
        *map(str, words),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        cwd=folder,
        env={**ours, **(variables or {})},
        process_group=0,
    )
    assert process.stdout
    said = [""]
    try:
        async for line in process.stdout:
            said.append(line.decode(errors="replace").strip())
            if said[-1].startswith(("Resolved", "Download", "Building", "Prepared", "Installed")):
                opening_log.info("%s", said[-1])
        await process.wait()
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
    if process.returncode:
        raise ProgramFailed(" ".join(" ".join(said).split())[-_MOST_SAID:].rstrip("."))
    return said[-1]
