"""`episode-broker status`. It needs a broker to begin with; `--watch` then waits for one that goes away."""

import argparse
import asyncio
import contextlib
import json
import sys
import time
from collections.abc import AsyncIterator
from typing import Any

from google.protobuf.json_format import ParseDict
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from broker.client import BrokerAbsent, Client
from broker.client.options import DialOptions
from broker.console.options import JsonOptions, option, read_options
from broker.console.text import printable
from broker.episodes import choose_bundle
from broker.monitor.terminal import MOST_IN_FULL, draw
from broker.wire import broker_pb2 as pb

_INTERVAL = 1.0


class StatusOptions(JsonOptions, DialOptions):
    watch: bool = option(False, "", "keep it up to date")
    detail: str = option("", "NAME", f"the bundle to show in full (default: all, if at most {MOST_IN_FULL})")


def run(arguments: argparse.Namespace) -> None:
    asyncio.run(_show(read_options(StatusOptions, arguments)))


async def _show(options: StatusOptions) -> None:
    client = options.admin()
    console = Console()
    status = await client.status()
    if options.detail and not options.as_json:
        choose_bundle(options.detail, [bundle["name"] for bundle in status["bundles"]])
    if options.watch and options.as_json:
        await _print_lines(client, status)
    elif options.watch:
        await _keep_drawing(client, status, options.detail, console)
    elif options.as_json:
        print(json.dumps(status, indent=2))
    else:
        console.print(_drawn(status, options.detail, console))


async def _print_lines(client: Client, first: dict[str, Any]) -> None:
    async for status in _following(client, first):
        if status is None:
            print(_away(client), file=sys.stderr)
        else:
            print(json.dumps(status), flush=True)


async def _keep_drawing(client: Client, first: dict[str, Any], detail: str, console: Console) -> None:
    """In place on a terminal, and one frame after another elsewhere."""
    with contextlib.ExitStack() as stack:
        live = stack.enter_context(Live(console=console, auto_refresh=False)) if console.is_interactive else None
        async for status in _following(client, first):
            heading = Text(f"{printable(client.address)} at {time.strftime('%H:%M:%S')}", "dim")
            body = Text(_away(client), "bold red") if status is None else _drawn(status, detail, console)
            frame = Group(heading, body)
            if live:
                live.update(frame, refresh=True)
            else:
                console.print(frame, Text())


async def _following(client: Client, first: dict[str, Any]) -> AsyncIterator[dict[str, Any] | None]:
    """Each status in turn, and one None for each time that the broker goes away."""
    present = True
    yield first
    while True:
        await asyncio.sleep(_INTERVAL)
        try:
            status = await client.status()
        except BrokerAbsent:
            status = None
        if present or status is not None:
            yield status
        present = status is not None


def _away(client: Client) -> str:
    return f"no broker answers at {printable(client.address)}. Waiting for it to come back."


def _drawn(status: dict[str, Any], detail: str, console: Console) -> Group:
    return draw(ParseDict(status, pb.StatusResponse()), console.width, detail)
