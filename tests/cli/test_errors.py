import socket
import sys
from importlib.metadata import entry_points, version

import pytest

from examples.ports import free_port
from tests.counting import SOURCE
from tests.upstreams import ROOT

SERVE = ("episode-broker", "serve", "--listen=127.0.0.1:0")


@pytest.fixture
def exit_of(monkeypatch):
    """Runs a command in this process, and returns what it exits with: a status, or the line that Python would print."""

    def exit_of(*command):
        monkeypatch.chdir(ROOT)
        monkeypatch.setattr(sys, "argv", list(command))
        monkeypatch.setattr(sys, "path", list(sys.path))
        [script] = entry_points(group="console_scripts", name=command[0])
        with pytest.raises(SystemExit) as ended:
            script.load()()
        return ended.value.code

    return exit_of


def assert_error(line, *words):
    assert line.startswith("error: ") and line.isprintable(), line
    assert all(word in line for word in words), line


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
        ((*SERVE, SOURCE, SOURCE), ['two bundles are named "Counting"', "NAME=SOURCE"]),
        ((*SERVE, SOURCE, "--capacity=0"), ["--capacity is '0'", "greater than or equal to 1"]),
        ((*SERVE, SOURCE, "--replay-attempts=0"), ["--replay-attempts is '0'"]),
        ((*SERVE, SOURCE, "--idle-timeout=nan"), ["--idle-timeout"]),
        ((*SERVE, SOURCE, "--listen=7400"), ["HOST:PORT"]),
        (("episode-broker", "episodes", "--state-dir=tests"), ["no journal"]),
        (("episode-broker", "episodes", "--state-dir=tests", "--since=yesterday"), ["--since", "10m"]),
        (("episode-broker", "episodes", "--failed", "--max-reward=0"), ["has no reward"]),
        (("episode-broker", "tasks", "--state-dir=tests", "--since=1h", "--until=2h"), ["--until", "not later"]),
        (("episode-broker", "tasks", "--state-dir=tests", "--every=weekly"), ["--every", "1d"]),
    ],
)
def test_a_mistake_is_one_line_with_its_cause_and_its_fix(exit_of, command, words):
    assert_error(exit_of(*command), *words)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ((*SERVE, "python:no_such_module:x"), ['no Python module "no_such_module"', "PYTHONPATH"]),
        ((*SERVE, "python:tests.counting"), ["python:module:attribute"]),
        ((*SERVE, "python:tests.counting:reward_for"), ["TypeError", "--log-level debug"]),
        ((*SERVE, SOURCE, "--listen=0.0.0.0:0"), ["open to other hosts", "--token-file", "--insecure"]),
        ((*SERVE, SOURCE, "--token-file=missing"), ["cannot read the token file"]),
        ((*SERVE, SOURCE, "--tls-cert=README.md", "--tls-key=README.md"), ["TLS files cannot be used"]),
        ((*SERVE, SOURCE, "--state-dir=README.md"), ["--state-dir"]),
        (("gym-facade", "serve", "--host=0.0.0.0", "--port=0"), ["open to other hosts", "--insecure"]),
    ],
)
async def test_a_mistake_that_a_starting_server_finds_is_one_line_too(stack, command, words):
    await assert_one_line(stack, command, *words)


async def test_a_port_in_use_is_one_line(stack):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        await assert_one_line(stack, (*SERVE, SOURCE, f"--listen=127.0.0.1:{port}"), "already in use", "--listen")
        await assert_one_line(stack, ("gym-facade", "serve", f"--port={port}"), "already in use", "--port")


@pytest.mark.parametrize(
    "command", ["status", "status --watch", "drain", "cancel e", "reload", "episodes", "tasks", "warm b --split=all"]
)
def test_an_absent_broker_is_one_line(exit_of, capsys, command):
    address = f"127.0.0.1:{free_port()}"
    line = exit_of("episode-broker", *command.split(), f"--broker={address}")
    assert_error(line, f"error: no broker answers at {address}", "episode-broker serve")
    assert capsys.readouterr() == ("", "")


async def test_a_bundle_or_split_that_the_broker_lacks_is_one_line_with_the_choices(stack):
    broker = await stack.broker(f"a={SOURCE}", f"b={SOURCE}", source=None)
    facade = ("gym-facade", "serve", "--port=0", f"--broker={broker.address}")
    await assert_one_line(stack, (*facade, "--bundle=c"), 'no bundle "c". It has: a, b.')
    await assert_one_line(stack, facade, "--bundle", "a, b")
    warm = ("episode-broker", "warm", "a", "--split=valid", f"--broker={broker.address}")
    await assert_one_line(stack, warm, 'no split "valid". It has: all, eval.')


@pytest.mark.parametrize("command", ["episode-broker", "gym-facade"])
def test_both_commands_have_a_version_and_help(exit_of, capsys, command):
    assert exit_of(command, "--version") == 0
    assert capsys.readouterr().out == f"{command} {version('episode-broker')}\n"
    assert exit_of(command, "serve", "--help") == 0
    assert "(default: 127.0.0.1:7400)" in " ".join(capsys.readouterr().out.split())
