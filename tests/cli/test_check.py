"""`episode-broker check`, on each kind of source, sound and broken."""

import json
import re

import psutil
import pytest

from tests import bundles
from tests.upstreams import ROOT, free_port, gym_folder, gym_server, plain_openenv_server

COUNTER = "example_session_state_mgmt"
DOCS = (ROOT / "docs/sources.md").read_text()
[GUESS] = re.findall(r"```python\n(# guess\.py.*?)```", DOCS, re.DOTALL)


@pytest.fixture(scope="module")
def servers():
    with plain_openenv_server() as openenv, gym_server(COUNTER) as gym:
        yield openenv.url, f"gym+{gym.url}"


@pytest.fixture
def check(stack):
    """Runs the command, and returns its status and the text after each label. It must leave nothing behind."""
    (temporary := stack.folder / "tmp").mkdir()

    async def check(*arguments, cwd=stack.folder):
        status, output = await stack.run("episode-broker", "check", *arguments, cwd=cwd, env={"TMPDIR": str(temporary)})
        assert not list(temporary.iterdir())
        assert not [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(str(temporary))]
        return status, [tuple(line.split(maxsplit=1)) for line in output.splitlines()]

    return check


def without_timings(lines):
    return [(label, re.sub(r"[\d,.]+ ms", "", text)) for label, text in lines]


async def test_the_workshop_reads_as_the_docs_show_it(check):
    command, *shown = re.search(r"\$ episode-broker check (.*?)```", DOCS, re.DOTALL)[1].splitlines()
    status, lines = await check(*command.split(), cwd=ROOT)
    assert status == 0
    assert without_timings(lines) == without_timings(line.split(maxsplit=1) for line in shown)


async def test_a_bundle_whose_deploy_fails_gives_the_reason(stack, check):
    status, lines = await check(bundles.failing_deploy(stack.folder / "bundle"))
    assert (status, lines[-1][0]) == (1, "problem")
    assert "no counter is in stock" in lines[-1][1]


async def test_the_documented_python_source_looks_deterministic_until_it_is_made_random(stack, check):
    (stack.folder / "guess.py").write_text(GUESS)
    status, lines = await check("python:guess:Guess", "--index=1")
    said = dict(lines)
    assert (status, said["task"], said["tools"], said["verdict"]) == (0, "train[1] game-1", "guess", "reward 0")
    assert said["replay"].startswith("looks deterministic")

    (stack.folder / "dice.py").write_text("import uuid\n" + GUESS.replace('"higher"', "uuid.uuid4().hex"))
    status, lines = await check("python:dice:Guess", "--index=1")
    assert status == 0
    assert re.match("not deterministic.*the output of guess", dict(lines)["replay"])


async def test_a_python_source_that_raises_while_scoring_is_a_problem(stack, check):
    (stack.folder / "guess.py").write_text(GUESS.replace("else 0.0", "else 1 / 0"))
    status, lines = await check("python:guess:Guess", "--index=1")
    assert (status, lines[-1]) == (1, ("problem", "score raised ZeroDivisionError: division by zero"))


async def test_an_openenv_server_is_played_from_its_tasks_or_a_row(stack, check, servers):
    (stack.folder / "rows.jsonl").write_text(json.dumps({"reset": {"target": 1}}))
    for arguments, verdict in [(["/listed"], "reward 0.25"), (["/counter", "--rows=rows.jsonl"], "reward 1")]:
        status, lines = await check(servers[0] + arguments[0], *arguments[1:])
        said = dict(lines)
        assert (status, said["tools"], said["verdict"]) == (0, "add", verdict)
        assert said["replay"].startswith("looks deterministic")

    status, lines = await check(f"{servers[0]}/unrewarded")
    assert status == 1
    assert any(label == "problem" and "gave no reward" in text for label, text in lines)


async def test_a_gym_server_is_played_from_a_row_and_without_one_asks_for_it(check, servers):
    status, lines = await check(servers[1], f"--rows={gym_folder(COUNTER) / 'data/example.jsonl'}")
    said = dict(lines)
    assert (status, said["tools"]) == (0, "increment_counter, get_counter_value")
    assert said["replay"].startswith("looks deterministic")

    status, lines = await check(servers[1])
    assert status == 1
    assert "--rows FILE" in lines[-1][1]


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("./missing", "there is no folder"),
        ("http://127.0.0.1:{unused}", "no OpenEnv server answers"),
        ("{openenv}/board", "no MCP tools"),
        ("gym+http://127.0.0.1:{unused}", "no Gym server answers"),
        ("python:missing:Source", 'no Python module "missing"'),
        ("python:json:nothing", "is not a source"),
        ("python:typo:Source", "SyntaxError"),
        ("python:needy:Source", "No module named 'a_package_that_is_absent'"),
        ("python:missing.inner:Source", 'no Python module "missing.inner"'),
        ("python:json:loads", "TypeError"),
    ],
)
async def test_a_source_that_cannot_be_opened_gives_one_line(stack, check, servers, source, told):
    (stack.folder / "typo.py").write_text("def (")
    (stack.folder / "needy.py").write_text("import a_package_that_is_absent")
    status, [(label, text)] = await check(source.format(unused=free_port(), openenv=servers[0]))
    assert (status, label) == (1, "error:")
    assert told in text
