"""What the template does ahead for an MCP server saves work, and changes nothing that the server sees."""

from broker.sandbox.fork.template import open_template
from tests.sandbox.fork.images import ask, make_image

LIBRARIES = """
import asyncio, logging, jsonschema, uvicorn
from mcp.server.fastmcp import FastMCP

def judge(instance, schema):
    try:
        jsonschema.validate(instance, schema)
    except (jsonschema.SchemaError, jsonschema.ValidationError) as error:
        return type(error).__name__

class Counting(uvicorn.Server):
    async def on_tick(self, counter):
        self.ticks = counter
        return counter == 3

def run_until_told(kind):
    config = uvicorn.Config(None)
    config.encoded_headers = []
    server = kind(config)

    async def main():
        asyncio.get_running_loop().call_soon(setattr, server, "should_exit", True)
        await server.main_loop()

    asyncio.run(main())
    return getattr(server, "ticks", None), [name.decode() for name, _ in server.server_state.default_headers]
"""


async def answers(tmp_path, *expressions):
    async with open_template(make_image(tmp_path, LIBRARIES), {}, tmp_path) as template:
        assert template.afresh == ""
        server = await template.start()
        return [await ask(server, expression) for expression in expressions]


async def test_a_schema_that_is_unsound_or_unmet_is_refused_every_time(tmp_path):
    cases = "[(1, {'type': 'integer'}), ('a', {'type': 'integer'}), (1, {'type': 'none'})] * 2"
    judged, is_wrapped = await answers(
        tmp_path,
        f"[judge(*case) for case in {cases}]",
        "hasattr(jsonschema.Draft202012Validator.check_schema, '__wrapped__')",
    )
    assert (judged, is_wrapped) == ([None, "ValidationError", "SchemaError"] * 2, True)


async def test_the_server_is_still_the_first_to_configure_logging(tmp_path):
    untouched, configured = await answers(
        tmp_path,
        "[len(logging.root.handlers), logging.root.level]",
        "FastMCP(log_level='ERROR') and [len(logging.root.handlers), logging.root.level]",
    )
    assert (untouched, configured) == ([0, 30], [1, 40])


async def test_uvicorn_stops_when_told_and_a_server_with_a_tick_of_its_own_keeps_the_pace(tmp_path):
    ran = await answers(tmp_path, "run_until_told(uvicorn.Server)", "run_until_told(Counting)")
    assert ran == [[None, ["date"]], [3, []]]
