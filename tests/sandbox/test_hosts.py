"""Sandboxes on other kinds of host: for a user who is not root, and in a network of the tests' own."""

import os
import subprocess
import sys

import pytest

from tests.other_user import needs_root
from tests.sandbox.ordinary_user import as_ordinary_user
from tests.sandbox.small_world import IN_A_SMALL_WORLD
from tests.sources.harbor.tasks import write_task
from tests.stack import BIN, ROOT

pytestmark = needs_root

NETWORK = "tests/sandbox/network_cases.py"
WITH_ONE_ID = """
import asyncio, os, pathlib
from broker.sandbox.container.engine import open_engine
from broker.sandbox.container.image import load_archive
from broker.sandbox.options import SandboxOptions
from tests.sandbox.container.images import BASE_ARCHIVE, image_of, said, without_registries

async def main(home):
    os.environ.update(without_registries(home / "cache"))
    await load_archive(BASE_ARCHIVE, SandboxOptions())
    lines = "RUN apt-get update && apt-get install -y jq", "RUN useradd -m app && chown app /srv", "USER app"
    image = await image_of(home / "context", *lines)
    async with open_engine(SandboxOptions(), home) as engine:
        print(await said(await engine.start(image), "echo $(jq -n 1+1; id -u) $HOME"))

asyncio.run(main(pathlib.Path.home()))
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


def output_of(*command, **variables):
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def run_tests(through, folder, *files, **variables):
    options = ["-q", "-p", "no:cacheprovider", "-p", "no:benchmark", "--tb=short", f"--basetemp={folder}"]
    assert "skipped" not in output_of(*through, sys.executable, "-m", "pytest", *options, *files, **variables)


def test_an_ordinary_user_gets_the_same_sandboxes_and_limits(home):
    files = "tests/sandbox/container/test_sandbox.py", "tests/sandbox/container/test_limits.py"
    run_tests(as_ordinary_user(home), home / "sandboxes", *files, TESTS_CACHE=f"{home}/cache")


@pytest.mark.timeout(1200)
def test_an_ordinary_users_terminals_stand_the_same_tricks(home):
    files = [f"tests/sources/harbor/test_{name}.py" for name in ("shell", "hidden_tests", "following")]
    files.append("tests/sources/classes/test_sandboxed.py")
    run_tests(as_ordinary_user(home), home / "terminals", *files, TESTS_CACHE=f"{home}/cache")


def test_an_ordinary_users_episodes_have_networks_of_their_own(home):
    run_tests([*IN_A_SMALL_WORLD, *as_ordinary_user(home)], home / "network", NETWORK, TESTS_CACHE=f"{home}/cache")


def test_roots_episodes_have_networks_of_their_own(container_cache, tmp_path):
    run_tests(IN_A_SMALL_WORLD, tmp_path / "run", NETWORK, TESTS_CACHE=os.environ["XDG_CACHE_HOME"])


def test_without_subordinate_ids_every_user_is_root_and_start_up_says_so(tmp_path):
    said = output_of(*as_ordinary_user(tmp_path, has_subordinate_ids=False), sys.executable, "-c", WITH_ONE_ID)
    assert "2 0 /home/app\n" in said
    assert "every user of a container will be its root" in said


def test_a_host_with_no_route_out_refuses_a_model_with_a_shell_and_a_network(container_cache, tmp_path):
    check = "unshare", "--net", BIN / "episode-broker", "check", f"harbor:{write_task(tmp_path / 'task')}", "--all"
    refused = subprocess.run(check, capture_output=True, text=True)
    assert refused.returncode == 1 and "no default route. Give it one, or pass --network none" in refused.stderr


def test_a_host_with_no_route_out_says_so_at_start_up():
    ask = "import asyncio, broker.sandbox.uplink as u; asyncio.run(u.barred_addresses(u.SandboxOptions(), 'localhost'))"
    assert "will be masked, since this host has no default route" in output_of(
        "unshare", "--net", sys.executable, "-c", ask
    )
