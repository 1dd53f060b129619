"""`episode-broker check`, on each kind of source, sound and broken."""

import json
import os
import re
import subprocess

import psutil
import pytest

from examples.ports import free_port
from tests import bundles
from tests.stack import BIN, PATIENCE
from tests.upstreams import GYM_COUNTER, ROOT, gym_folder

DOCS = (ROOT / "docs/sources.md").read_text()
[GUESS] = re.findall(r"```python\n(# guess\.py.*?)```", (ROOT / "docs/python-source.md").read_text(), re.DOTALL)
IN_A_WORKER = """
import asyncio, sys

async def close(self):
    print("loop", type(asyncio.get_running_loop()).__name__)
    sys.exit(3)

Game.close = Guess.close = close
"""


@pytest.fixture
def check(tmp_path):
    """Runs the command, and returns its status and the text after each label. It must leave nothing behind."""
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    environment = os.environ | {"TMPDIR": str(temporary), "XDG_STATE_HOME": str(tmp_path / "state")}

    def check(*arguments, cwd=tmp_path):
        command = [BIN / "episode-broker", "check", *arguments]
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=PATIENCE)
        output = done.stderr + done.stdout
        assert "Traceback" not in output
        assert not list(temporary.iterdir())
        assert not [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(str(temporary))]
        return done.returncode, [tuple(line.split(maxsplit=1)) for line in output.splitlines()]

    return check


def without_timings(lines):
    return [(label, re.sub(r"[\d,.]+ ms", "", text)) for label, text in lines]


def test_the_workshop_reads_as_the_docs_show_it(check):
    command, *shown = re.search(r"\$ episode-broker check (.*?)```", DOCS, re.DOTALL)[1].splitlines()
    status, lines = check(*command.split(), cwd=ROOT)
    assert status == 0
    assert without_timings(lines) == without_timings(line.split(maxsplit=1) for line in shown)


def test_a_bundle_whose_deploy_fails_gives_the_reason(tmp_path, check):
    status, lines = check(bundles.failing_deploy(tmp_path / "bundle"))
    assert (status, lines[-1][0]) == (1, "problem")
    assert "no counter is in stock" in lines[-1][1]


def test_a_bundle_that_can_tell_the_lanes_apart_is_a_problem_unless_the_episode_api_is_chosen(tmp_path, check):
    bundle = bundles.workshop_copy(tmp_path / "bundle")
    an_agent_runs = "each.name == 'agentenv-proxy' for each in threading.enumerate()"
    verifier = f"import threading\nasync def verify(url):\n    return [{{'result': any({an_agent_runs})}}]\n"
    (bundle / "artifacts/value/verify.py").write_text(verifier)

    status, lines = check(bundle, "--reward=value")
    assert (status, dict(lines)["lane"]) == (1, "the fast lane")
    assert lines[-1] == ("problem", "the lanes differ in the reward, the scores. Pass --episode-api, and report it.")

    status, lines = check(bundle, "--reward=value", "--episode-api")
    assert (status, dict(lines)["lane"]) == (0, "the episode API, because --episode-api is set")
    assert "lanes" not in dict(lines)


def test_the_documented_python_source_looks_deterministic_until_it_is_made_random(tmp_path, check):
    (tmp_path / "guess.py").write_text(GUESS)
    status, lines = check("python:guess:Guess", "--index=1")
    said = dict(lines)
    assert (status, said["task"], said["tools"], said["verdict"]) == (0, "train[1] game-1", "guess", "reward 0")
    assert said["replay"].startswith("looks deterministic")

    (tmp_path / "dice.py").write_text("import uuid\n" + GUESS.replace('"higher"', "uuid.uuid4().hex"))
    status, lines = check("python:dice:Guess", "--index=1")
    assert status == 0
    assert re.match("not deterministic.*the output of guess", dict(lines)["replay"])


def test_a_python_source_that_raises_while_scoring_is_a_problem(tmp_path, check):
    (tmp_path / "guess.py").write_text(GUESS.replace("else 0.0", "else 1 / 0"))
    status, lines = check("python:guess:Guess", "--index=1")
    problem = "the episode was masked (verifier_error): scoring raised ZeroDivisionError: division by zero"
    assert (status, lines[-1]) == (1, ("problem", problem))


def test_a_source_is_played_in_a_worker_whose_output_and_failed_closes_are_shown(tmp_path, check):
    (tmp_path / "guess.py").write_text(GUESS + IN_A_WORKER)
    status, lines = check("python:guess:Guess", "--index=1")
    assert ("loop", "WorkerLoop") in lines
    problems = [text for label, text in lines if label == "problem"]
    assert status == 1
    assert problems == ["an episode's close raised SystemExit: 3", "the source's close raised SystemExit: 3"]


def test_a_source_that_ends_its_process_is_a_problem(tmp_path, check):
    (tmp_path / "guess.py").write_text("import os\n" + GUESS.replace("self.guesses.append(number)", "os._exit(3)"))
    status, lines = check("python:guess:Guess")
    assert (status, lines[-1][0]) == (1, "problem")
    assert lines[-1][1].startswith("call failed (session_lost)")


def test_an_openenv_server_is_played_from_its_tasks_or_a_row(tmp_path, check, openenv_server):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"reset": {"target": 1}}))
    for arguments, verdict in [(["/listed"], "reward 0.25"), (["/counter", "--rows=rows.jsonl"], "reward 1")]:
        status, lines = check(openenv_server.url + arguments[0], *arguments[1:])
        said = dict(lines)
        assert (status, said["tools"], said["verdict"]) == (0, "add", verdict)
        assert said["replay"].startswith("looks deterministic")

    status, lines = check(f"{openenv_server.url}/unrewarded")
    assert status == 1
    assert any(label == "problem" and "gave no reward" in text for label, text in lines)

    status, [(label, text)] = check(f"{openenv_server.url}/toolless")
    assert (status, label) == (1, "error:")
    assert "neither MCP tools nor actions" in text


@pytest.mark.parametrize(
    ("path", "judged"),
    [
        ("quiz", "looks deterministic: two plays agreed on the reset's observation"),
        ("unprompted", "looks deterministic"),
        ("with-id", "not deterministic: two plays of the same calls differed in the reset's observation."),
    ],
)
def test_an_openenv_server_needs_no_rows_and_its_reset_counts(check, openenv_server, path, judged):
    status, lines = check(f"{openenv_server.url}/{path}")
    said = dict(lines)
    assert (status, said["tools"], said["verdict"]) == (0, "step", "reward -0.25")
    assert said["reset"].startswith('{"numbers":')
    assert said["replay"].startswith(judged)


def test_a_typed_row_is_checked_by_its_task_data(tmp_path, check, openenv_server):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"task_input": {"task_data": {"reset": {"scale": 10}}}}))
    _, lines = check(f"{openenv_server.url}/constant", "--rows=rows.jsonl")
    assert dict(lines)["reset"] == '{"numbers":[20,30]}'


def test_a_gym_server_is_played_from_a_row_and_without_one_asks_for_it(check, gym_counter):
    source = f"gym+{gym_counter.url}"
    status, lines = check(source, f"--rows={gym_folder(GYM_COUNTER) / 'data/example.jsonl'}")
    said = dict(lines)
    assert (status, said["tools"]) == (0, "increment_counter, get_counter_value")
    assert said["replay"].startswith("looks deterministic")

    status, lines = check(source)
    assert status == 1
    assert "--rows FILE" in lines[-1][1]


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("./missing", "there is no folder"),
        ("http://127.0.0.1:{unused}", "no OpenEnv server answers"),
        ("gym+http://127.0.0.1:{unused}", "no Gym server answers"),
        ("python:missing:Source", 'no Python module "missing"'),
        ("python:json:nothing", "is not a source"),
        ("python:typo:Source", "SyntaxError"),
        ("python:needy:Source", "No module named 'a_package_that_is_absent'"),
        ("python:missing.inner:Source", 'no Python module "missing.inner"'),
        ("python:json:loads", "TypeError"),
    ],
)
def test_a_source_that_cannot_be_opened_gives_one_line(tmp_path, check, source, told):
    (tmp_path / "typo.py").write_text("def (")
    (tmp_path / "needy.py").write_text("import a_package_that_is_absent")
    status, [(label, text)] = check(source.format(unused=free_port()))
    assert (status, label) == (1, "error:")
    assert told in text
