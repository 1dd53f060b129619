import socket
from importlib.metadata import version

import pytest

from tests.counting import SOURCE
from tests.stack import free_port

SERVE = ("episode-broker", "serve", "--listen=127.0.0.1:0")


async def assert_one_line(stack, command, *words, **options):
    code, output = await stack.run(*command, **options)
    assert (code, output.count("\n"), output[:7]) == (1, 1, "error: "), output
    assert all(word in output for word in words), output


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (SERVE, ["nothing to serve", "Give a SOURCE"]),
        ((*SERVE, "./no-such-bundle"), ["no folder", "no-such-bundle", "Give the path"]),
        ((*SERVE, "./\x1b[2J"), ["no folder", "\\x1b[2J"]),
        ((*SERVE, "ftp://127.0.0.1"), ["is not a source", "gym+http://"]),
        ((*SERVE, "python:no_such_module:x"), ['no Python module "no_such_module"', "PYTHONPATH"]),
        ((*SERVE, "python:tests.counting"), ["python:module:attribute"]),
        ((*SERVE, "python:tests.counting:reward_for"), ["TypeError", "--log-level debug"]),
        ((*SERVE, SOURCE, SOURCE), ['two bundles are named "Counting"', "NAME=SOURCE"]),
        ((*SERVE, SOURCE, "--capacity=0"), ["--capacity is '0'", "greater than or equal to 1"]),
        ((*SERVE, SOURCE, "--replay-attempts=0"), ["--replay-attempts is '0'"]),
        ((*SERVE, SOURCE, "--idle-timeout=nan"), ["--idle-timeout"]),
        ((*SERVE, SOURCE, "--listen=7400"), ["HOST:PORT"]),
        ((*SERVE, SOURCE, "--listen=0.0.0.0:0"), ["open to other hosts", "--token-file", "--insecure"]),
        ((*SERVE, SOURCE, "--token-file=missing"), ["cannot read the token file"]),
        ((*SERVE, SOURCE, "--tls-cert=README.md", "--tls-key=README.md"), ["TLS files cannot be used"]),
        ((*SERVE, SOURCE, "--state-dir=README.md"), ["--state-dir"]),
        (("gym-facade", "serve", "--host=0.0.0.0", "--port=0"), ["open to other hosts", "--insecure"]),
        (("episode-broker", "episodes", "--state-dir=tests"), ["no journal"]),
        (("episode-broker", "episodes", "--state-dir=tests", "--since=yesterday"), ["--since", "10m"]),
    ],
)
async def test_a_mistake_is_one_line_with_its_cause_and_its_fix(stack, command, words):
    await assert_one_line(stack, command, *words)


async def test_a_port_in_use_is_one_line(stack):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        await assert_one_line(stack, (*SERVE, SOURCE, f"--listen=127.0.0.1:{port}"), "already in use", "--listen")
        await assert_one_line(stack, ("gym-facade", "serve", f"--port={port}"), "already in use", "--port")


@pytest.mark.parametrize("command", [["status"], ["drain"], ["reload"], ["episodes"], ["warm", "b", "--split=all"]])
async def test_an_absent_broker_is_one_line(stack, command):
    address = f"127.0.0.1:{free_port()}"
    await assert_one_line(stack, ("episode-broker", *command, f"--broker={address}"), address, "episode-broker serve")


async def test_a_bundle_or_split_that_the_broker_lacks_is_one_line_with_the_choices(stack):
    broker = await stack.broker(f"a={SOURCE}", f"b={SOURCE}", source=None)
    facade = ("gym-facade", "serve", "--port=0", f"--broker={broker.address}")
    await assert_one_line(stack, (*facade, "--bundle=c"), 'no bundle "c". It has: a, b.')
    await assert_one_line(stack, facade, "--bundle", "a, b")
    warm = ("episode-broker", "warm", "a", "--split=valid", f"--broker={broker.address}")
    await assert_one_line(stack, warm, 'no split "valid". It has: all, eval.')


@pytest.mark.parametrize("command", ["episode-broker", "gym-facade"])
async def test_both_commands_have_a_version_and_help(stack, command):
    assert await stack.run(command, "--version") == (0, f"{command} {version('episode-broker')}\n")
    assert "(default: 127.0.0.1:7400)" in " ".join((await stack.run(command, "serve", "--help"))[1].split())
