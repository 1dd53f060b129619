"""The exported server as Gym launches it, from a folder that the first release wrote."""

import asyncio
import json
import os
import re
import shlex
import signal
import sys
import tomllib
from pathlib import Path

import psutil
import pytest
import yaml

from broker.episodes import BrokerError
from examples.ports import free_port
from gym_facade.export.folder import write_folders
from gym_facade.export.own_broker import build_venv, serve_arguments
from gym_facade.export.server_block import ServerBlock
from gym_facade.options import FacadeOptions
from tests import counting
from tests.stack import BIN, Rollout, is_running, status, until
from tests.upstreams import ROOT

# Users keep these files for years. Never change them: add the next format beside them.
FIRST_APP = """\
from gym_facade.launched import main

if __name__ == "__main__":
    main()
"""
FIRST_CONFIG = """\
global_aiohttp_connector_limit_per_host: 0
global_aiohttp_connector_limit: 0
own_resources_server:
  resources_servers:
    own:
      entrypoint: app.py
      domain: agent
      source: "python:tests.counting:Counting"
      source_dir: "../../checkout"
      serve:
        capacity: 3
        replay: true
shared_resources_server:
  resources_servers:
    shared:
      entrypoint: app.py
      domain: agent
      broker: "127.0.0.1:7400"
      bundle: "Counting"
      job: "nightly"
      mcp: true
"""
FIRST_MANIFEST = """\
{"format": 1, "files": {"app.py": "2d711642b726b04401627ca9fbac32f5c8530fb1903cc4db02258717921a4881"}}
"""

AS_UNDER_RAY = "exec env --block-signal=INT {} app.py"


def launch(stack, name, *, shell="", top=None, **changes):
    """As `gym env start` does: in the server's folder, with the config in two variables."""
    folder = stack.folder / "resources_servers" / name
    if not folder.exists():
        folder.mkdir(parents=True)
        (folder / "app.py").write_text(FIRST_APP)
        (stack.folder / "checkout").symlink_to(ROOT)
        (stack.folder / "tmp").mkdir()
    config, instance = yaml.safe_load(FIRST_CONFIG) | (top or {}), f"{name}_resources_server"
    config[instance]["resources_servers"][name] |= {"host": "127.0.0.1", "port": free_port(), **changes}
    environment = {
        "NEMO_GYM_CONFIG_DICT": yaml.safe_dump(config),
        "NEMO_GYM_CONFIG_PATH": instance,
        "PYTHONPATH": "",
        "TMPDIR": str(stack.folder / "tmp"),
    }
    command = ["/bin/bash", "-c", shell.format(shlex.quote(sys.executable))] if shell else ["python", "app.py"]
    return stack.start(*command, env=environment, cwd=folder)


def server_block(top=None, **block):
    config = {"s": {"resources_servers": {"s": {"entrypoint": "app.py", "port": 1, **block}}}, "words": "text"}
    return ServerBlock(json.dumps(config | (top or {})), "s")


def options(top=None, run="a run", environment=None, **block):
    return server_block(top, **block).facade_options(run, environment or {})


def own_broker_of(server):
    return next(iter(psutil.Process(server.pid).children()), None)


async def test_the_first_releases_folder_dials_its_broker_without_importing_gym(stack, session):
    broker = await stack.broker()
    server = await launch(stack, "shared", broker="${address}", top={"address": broker.address}).listening()

    rollout = await Rollout(session, server).seed()
    assert await rollout.call("increment") == "1"
    assert [job["name"] for job in (await status(broker))["bundles"][0]["jobs"]] == ["nightly"]
    assert (await rollout.verify())["reward"] == counting.reward_for(0, 1)
    loaded = " ".join(mapped.path for mapped in psutil.Process(server.pid).memory_maps())
    assert "/grpc/" in loaded
    assert "/ray/" not in loaded and "/pandas/" not in loaded


@pytest.mark.parametrize(
    ("ending", "how"),
    [
        (signal.SIGINT, {"shell": AS_UNDER_RAY}),
        (signal.SIGKILL, {"shell": AS_UNDER_RAY}),
        (signal.SIGKILL, {"num_workers": 2}),
        (signal.SIGKILL, {"shell": "({} app.py) 2>&1 | cat"}),  # as Gym does when it keeps logs
    ],
    ids=["interrupted under Ray", "killed under Ray", "killed with two workers", "its shell killed"],
)
async def test_a_server_with_its_own_broker_leaves_nothing_behind(stack, session, ending, how):
    stack.switch("sandbox")
    server = await launch(stack, "own", **how).listening()
    assert await (await Rollout(session, server).seed()).call("increment") == "1"
    family = [process.pid for process in psutil.Process(server.pid).children(recursive=True)]
    assert int(stack.events("process")[0][2]) in family
    assert list((stack.folder / "tmp").iterdir())

    server.signal(ending)

    await until(lambda: not any(map(is_running, family)), "the end of every process")
    assert len(stack.events("close")) == 1
    assert not list((stack.folder / "tmp").iterdir())


async def test_a_crashed_own_broker_comes_back_with_every_open_episode(stack, session):
    server = await launch(stack, "own", serve={"capacity": 256}).listening()
    rollouts = await asyncio.gather(*(Rollout(session, server).seed() for _ in range(256)))
    for count in ("1", "2"):
        assert set(await asyncio.gather(*(rollout.call("increment") for rollout in rollouts))) == {count}
        own_broker_of(server).kill()

    verdicts = await asyncio.gather(*(rollout.verify() for rollout in rollouts))
    assert {verdict["reward"] for verdict in verdicts} == {counting.reward_for(0, 2)}
    assert len(stack.events("start")) == 256


async def test_a_server_that_stops_while_its_broker_is_down_leaves_nothing_behind(stack, session):
    stack.switch("sandbox")
    server = await launch(stack, "own").listening()
    assert await (await Rollout(session, server).seed()).call("increment") == "1"
    family = [process.pid for process in psutil.Process(server.pid).children(recursive=True)]

    own_broker_of(server).kill()
    server.signal(signal.SIGINT)

    await server.ended()
    await until(lambda: not any(map(is_running, family)), "the end of every process", patience=30)
    assert not list((stack.folder / "tmp").glob("episode-broker-*"))


async def test_two_jobs_of_one_export_each_keep_a_journal_and_say_where(stack, session):
    servers = [launch(stack, "own") for _ in range(2)]
    verdicts = [await Rollout(session, await server.listening()).count_to(1) for server in servers]

    for server, verdict in zip(servers, verdicts, strict=True):
        server.signal(signal.SIGINT)
        await server.ended()
        (kept,) = re.findall(r"its journal is kept in (.*)", server.output)
        _, listed = await stack.run("episode-broker", "episodes", "--json", f"--state-dir={kept}")
        (line,) = listed.splitlines()
        assert verdict["broker_episode"] in line


async def test_a_new_run_forgets_the_journal_of_one_long_ago(stack):
    old = stack.folder / "state/episode-broker/exported-servers/old"
    old.mkdir(parents=True)
    os.utime(old, (0, 0))
    await launch(stack, "own").listening()
    await until(lambda: not old.exists(), "the end of the old run's folder")


async def test_a_server_whose_home_cannot_be_written_still_plays_and_says_what_it_cannot_keep(stack, session):
    (stack.folder / "state").touch()
    server = await launch(stack, "own").listening()
    assert (await Rollout(session, server).count_to(1))["reward"] == counting.reward_for(0, 1)
    assert "its journal cannot be kept" in server.output


async def test_a_state_dir_in_the_block_is_where_the_journal_goes(stack):
    await launch(stack, "own", serve={"state_dir": str(stack.folder / "mine")}).listening()
    assert (stack.folder / "mine/journal.sqlite").exists()
    assert not list(stack.folder.rglob("exported-servers"))


def test_the_brokers_environment_is_reused_only_for_the_same_requirements(tmp_path, monkeypatch):
    venv = tmp_path / "venv"
    requirements = tmp_path / "requirements.txt"
    requirements.write_text("# nothing\n")
    monkeypatch.setenv("PATH", str(BIN))
    build_venv(venv, requirements, reuse=True)
    assert (venv / "bin/python").exists()

    monkeypatch.setenv("PATH", str(tmp_path))
    build_venv(venv, requirements, reuse=True)
    requirements.write_text("./gone\n")
    with pytest.raises(BrokerError, match="needs uv on PATH"):
        build_venv(venv, requirements, reuse=True)

    monkeypatch.setenv("PATH", str(BIN))
    for _ in range(2):  # a build that failed is never taken for a finished one
        with pytest.raises(BrokerError, match="could not install"):
            build_venv(venv, requirements, reuse=True)


async def test_environments_do_not_inherit_the_keys_in_gyms_config(stack, session):
    server = await launch(stack, "own", top={"policy_api_key": "the-models-key"}).listening()
    seen = await (await Rollout(session, server).seed()).call("act", {"do": "environment"})
    assert str(stack.counting) in seen and "the-models-key" not in seen


async def test_a_dry_run_starts_nothing(stack):
    server = launch(stack, "own", top={"dry_run": True})
    assert (await server.ended(), server.output) == (0, "")
    assert not (stack.counting / "events").exists()


async def test_a_source_that_has_moved_is_one_line(stack):
    server = launch(stack, "own", source="./gone")
    assert await server.ended() == 1
    assert server.output.startswith("error: there is no folder") and server.output.count("\n") == 1


async def test_running_the_file_by_hand_says_how_to_run_it(stack):
    code, output = await stack.run("python", "-c", FIRST_APP)
    assert code == 1 and "gym env start" in output


def test_the_first_releases_manifest_still_tells_our_files_from_edits(tmp_path):
    (tmp_path / "export.json").write_text(FIRST_MANIFEST)
    (tmp_path / "app.py").write_text("x")
    write_folders({tmp_path: {"app.py": "new"}}, force=False)
    assert (tmp_path / "app.py").read_text() == "new"


def test_every_facade_option_can_be_set_in_the_block():
    block = tomllib.loads("""
        bundle = "b"
        job = "j"
        host = "localhost"
        port = 9
        workers = 3
        max_held = 7
        masked_as_error = true
        components = "a,b"
        mcp = true
        insecure = false
        broker = "localhost:9"
        broker_timeout = 5.0
        log_level = "error"
        log_json = true
    """) | {name: f"/{name}" for name in ("token_file", "tls_ca", "tls_cert", "tls_key")}
    assert block.keys() == FacadeOptions.model_fields.keys()
    assert options(**block).model_dump(mode="json") == block


def test_gyms_number_of_workers_is_the_facades():
    assert (options(num_workers=4).workers, options(num_workers=None).workers) == (4, 1)


def test_the_host_that_gym_chooses_does_not_open_the_facade_to_others():
    chosen = options(host="node-7.example")
    assert (chosen.host, chosen.insecure) == ("node-7.example", False)


def test_the_default_job_differs_between_runs_only():
    assert options(run="one").job == options(run="one").job != options(run="two").job


def test_the_replicas_of_one_nemo_rl_run_are_one_job():
    def job(node, ray_job, model):
        return options({"policy_base_url": [model]}, run=node, environment={"RAY_JOB_ID": ray_job}, host=node).job

    assert job("node-1", "01", "http://a/v1") == job("node-2", "01", "http://a/v1")
    assert job("node-1", "01", "http://a/v1") != job("node-1", "02", "http://a/v1")
    assert job("node-1", "01", "http://a/v1") != job("node-1", "01", "http://b/v1")


def test_the_block_beats_a_variable_which_beats_the_default():
    environment = {"EPISODE_BROKER_JOB": "variable", "EPISODE_BROKER_TLS_CA": "/ca"}
    assert options(environment=environment).job == "variable"
    assert options(environment=environment, job="block").job == "block"
    assert options(environment=environment).tls_ca == Path("/ca")
    assert options(environment=environment, source="./own").tls_ca is None


@pytest.mark.parametrize(
    ("top", "held"),
    [
        ({}, 512),
        ({"global_aiohttp_connector_limit_per_host": 0}, 0),
        ({"global_aiohttp_connector_limit_per_host": 16384}, 8192),
        ({"global_aiohttp_connector_limit_per_host": "${n}", "n": 64}, 32),
        ({"global_aiohttp_connector_limit_per_host": 1}, 1),
        ({"global_aiohttp_connector_limit_per_host": 0, "global_aiohttp_connector_limit": 100}, 50),
        ({"agent": {"responses_api_agents": {"simple_agent": {"num_workers": 4}}}}, 128),
    ],
)
def test_at_most_half_of_gyms_connections_are_held(top, held):
    assert options(top).max_held == held


def test_the_limit_that_we_assume_is_gyms_default():
    from nemo_gym.server_utils import GlobalAIOHTTPAsyncClientConfig

    assert options().max_held * 2 == GlobalAIOHTTPAsyncClientConfig().global_aiohttp_connector_limit_per_host


@pytest.mark.parametrize(("block", "named"), [({"max_held": "many"}, "s: max_held is"), ({"job": "${no}"}, "'no'")])
def test_a_bad_setting_is_named_in_one_line(block, named):
    with pytest.raises(BrokerError, match=named) as refusal:
        options(**block)
    assert "\n" not in str(refusal.value)


def test_a_misspelt_setting_is_warned_of_and_gyms_own_keys_are_not():
    block = server_block(max_hold=1, domain="agent", verified=False, description="text", datasets=[], value="text")
    assert list(block.misspellings()) == ['s: "max_hold" is not a setting. Did you mean "max_held"?']


def test_settings_become_flags_and_a_source_never_does():
    settings = {"idle_timeout": 5, "replay": True, "journal": False, "reward": "--a=1", "capacity": None}
    expected = ["--idle-timeout=5", "--replay", "--no-journal", "--reward=--a=1", "--", "--help"]
    assert serve_arguments("--help", settings) == expected
