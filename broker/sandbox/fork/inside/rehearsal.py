"""Spares each episode the work that an MCP server's libraries would do again and again with the same result.

It runs in the template, touches only libraries that the server has imported, and changes no answer that it gives.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from types import ModuleType
from typing import Annotated, Any

_REPEATS = 8
"""Python specialises code that has run a few times, by writing to it. In a fork that would copy its pages."""
_KEPT_SCHEMAS = 256


def rehearse() -> None:
    jobs = {
        "jsonschema.validators": _check_each_schema_once,
        "mcp.server.fastmcp": _build_apps,
        "uvicorn.server": _tick_once_a_second,
    }
    for name, job in jobs.items():
        if name in sys.modules:
            with contextlib.suppress(Exception):  # another version of the library, which then does it all itself
                job(sys.modules[name])


def _check_each_schema_once(validators: ModuleType) -> None:
    """The library checks a tool's schemas themselves on every call, which costs more than the rest of the call."""
    validator = validators.Draft202012Validator
    check = validator.check_schema.__func__
    sound: set[tuple[type, str]] = set()

    @functools.wraps(check)
    def check_once(kind: type, schema: Any, *more: Any, **options: Any) -> None:
        key = kind, repr(schema)
        if more or options or key not in sound:
            check(kind, schema, *more, **options)
            if not (more or options) and len(sound) < _KEPT_SCHEMAS:
                sound.add(key)

    validator.check_schema = classmethod(check_once)


def _tick_once_a_second(uvicorn: ModuleType) -> None:
    """It wakes ten times a second to see whether it should stop. Over a long rollout, that is most of its CPU."""
    asyncio = sys.modules["asyncio"]
    main_loop = uvicorn.Server.main_loop
    on_tick = uvicorn.Server.on_tick

    async def slower(server: Any) -> None:
        if type(server).on_tick is not on_tick:  # its own may count on the pace
            await main_loop(server)
            return
        while not await server.on_tick(0):  # the tick on which it does its work of each second
            await asyncio.sleep(1)

    uvicorn.Server.main_loop = slower


def _build_apps(fastmcp: ModuleType) -> None:
    """To fill the libraries' caches."""

    def tool(text: Annotated[str, ""], texts: list[str], number: int = 0) -> str:
        return text

    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    try:
        for _ in range(_REPEATS):
            server = fastmcp.FastMCP("rehearsal")
            server.add_tool(tool)
            server.streamable_http_app()
            server._mcp_server.create_initialization_options()
            [added] = server._tool_manager.list_tools()
            sys.modules["jsonschema"].validate({"result": ""}, added.output_schema)
    finally:
        root.handlers[:] = handlers  # it configures logging, which only the first to do so can
        root.setLevel(level)
