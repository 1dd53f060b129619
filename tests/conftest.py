import asyncio
import gc
import os
import resource
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis.internal.conjecture import providers

from tests.sandbox.container.images import cache_with_base
from tests.sandbox.fork.caches import shared_cache
from tests.stack import Stack, gym_session
from tests.tiers import is_for_release
from tests.upstreams import GYM_COUNTER, gym_server, plain_openenv_server

os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    GRADIO_ANALYTICS_ENABLED="False",
    WANDB_MODE="disabled",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    GRPC_VERBOSITY="NONE",
    SE_AVOID_STATS="true",
    SE_OFFLINE="true",
    # Many images forbid bytecode. Each of hundreds of processes would then compile what it imports all over again.
    PYTHONDONTWRITEBYTECODE="",
    # AgentEnv's local teardown runs `docker` even when nothing used it.
    DOCKER_HOST="unix:///nonexistent/episode-broker-tests.sock",
)
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
# A shell's background job ignores SIGINT, and so would the commands that the tests stop with it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Hypothesis would draw on the constants of every module so far imported, so a seed would not fix the examples.
assert providers._get_local_constants
providers._get_local_constants = lambda: providers._local_constants


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if is_for_release(item.nodeid, item.fixturenames):
            item.add_marker("release")


@pytest.fixture(scope="module", autouse=True)
def _no_earlier_garbage():
    """Else a collection in mid-test closes other tests' descriptors, and takes a second to walk all that's imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def stack(tmp_path):
    started = Stack(tmp_path)
    yield started
    started.close()


@pytest.fixture
async def session():
    async with gym_session() as opened:
        yield opened


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A broker of the counting environment and a facade, shared by a module's tests."""
    shared = Stack(tmp_path_factory.mktemp("served"))
    try:
        broker = asyncio.run(shared.broker("--capacity=4096", "--outage-timeout=0"))
        yield SimpleNamespace(stack=shared, broker=broker, facade=asyncio.run(shared.facade(broker)))
    finally:
        shared.close()


@pytest.fixture(scope="session")
def openenv_server():
    """Shared by the whole run, since it is slow to start. A test that kills it starts it again."""
    with plain_openenv_server() as server:
        yield server


@pytest.fixture(scope="session")
def gym_counter():
    """Gym's example counter, shared as `openenv_server` is."""
    with gym_server(GYM_COUNTER) as server:
        yield server


@pytest.fixture
async def gyms_client(request):
    """Gym's own client, shaped like a session. An indirect parameter is its limit on connections to one host."""
    from nemo_gym import server_utils

    limit = {"global_aiohttp_connector_limit_per_host": request.param} if hasattr(request, "param") else {}
    client = server_utils.set_global_aiohttp_client(server_utils.GlobalAIOHTTPAsyncClientConfig(**limit))

    def post(url, data, **options):
        return server_utils.request("POST", url, _internal=True, data=data.getvalue(), **options)

    yield SimpleNamespace(post=post)
    await client.close()
    server_utils._GLOBAL_AIOHTTP_CLIENT = None  # Gym allows one, and it belongs to this test's loop


@pytest.fixture
def container_cache(tmp_path_factory, monkeypatch):
    """The run's one cache of images, with the base image in it. Ask for it before `stack`."""
    variables = shared_cache(tmp_path_factory)
    variables |= cache_with_base(Path(variables["XDG_CACHE_HOME"]), os.environ)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
