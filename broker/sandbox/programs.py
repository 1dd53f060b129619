"""Runs the programs of a build. Their progress is logged as it comes, and cancelling ends them."""

import asyncio
import collections
import contextlib
import os
import re
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from broker.console.logs import opening_log
from broker.console.variables import ENV_PREFIX

# A package's build runs its own code, which must not see our tokens. The rest is meant for the user's own project.
_WITHHELD = (ENV_PREFIX, "PYTHON", "VIRTUAL_ENV", "UV_CONSTRAINT", "UV_BUILD_CONSTRAINT", "UV_OVERRIDE")
_UV_PROGRESS = re.compile("Resolved|Download|Building|Prepared|Installed")
_KEPT_LINES = 40
_LONGEST_LINE = 2000
_MOST_SAID = 600


class ProgramFailed(Exception):
    """The message is the end of its output, on one line."""

    def __init__(self, lines: list[str], step: str) -> None:
        super().__init__(end_of(lines))
        self.lines = lines
        self.step = step
        """The last line of its progress."""


def end_of(lines: list[str]) -> str:
    return " ".join(" ".join(lines).split())[-_MOST_SAID:].rstrip(".")


def inherited_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD)}


async def uv(*arguments: object, folder: Path | None = None, variables: Mapping[str, str] | None = None) -> str:
    """The user's own settings for uv hold, such as a package mirror."""
    from uv import find_uv_bin  # which only the `agentenv` extra installs

    return await run(find_uv_bin(), "--color=never", *arguments, folder=folder, variables=variables)


async def run(
    *words: object,
    folder: Path | None = None,
    variables: Mapping[str, str] | None = None,
    progress: re.Pattern[str] = _UV_PROGRESS,
    stdout: IO[bytes] | None = None,
) -> str:
    """Returns its last line of output. With `stdout`, that is only what it writes as errors."""
    process = await asyncio.create_subprocess_exec(
        *map(str, words),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=stdout or asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE if stdout else asyncio.subprocess.STDOUT,
        cwd=folder,
        env={**inherited_variables(), **(variables or {})},
        process_group=0,
    )
    output = process.stdout or process.stderr
    assert output
    said = collections.deque([""], _KEPT_LINES)
    step = ""
    try:
        while line := await _next_line(output):
            said.append(line.decode(errors="replace").strip()[:_LONGEST_LINE])
            if progress.match(said[-1]):
                step = said[-1]
                opening_log.info("%s", step)
        await process.wait()
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
    if process.returncode:
        raise ProgramFailed(list(said), step)
    return said[-1]


async def _next_line(output: asyncio.StreamReader) -> bytes:
    try:
        return await output.readline()
    except ValueError:  # it has dropped one that is too long, such as a progress bar
        return b"...\n"
