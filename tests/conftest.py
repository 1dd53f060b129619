import os
import resource

import pytest

from tests.stack import Stack, gym_session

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
    # AgentEnv's local teardown runs `docker` even when nothing used it.
    DOCKER_HOST="unix:///nonexistent/episode-broker-tests.sock",
)
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


@pytest.fixture
def stack(tmp_path):
    started = Stack(tmp_path)
    yield started
    started.close()


@pytest.fixture
async def session():
    async with gym_session() as opened:
        yield opened
