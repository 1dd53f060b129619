from types import SimpleNamespace

import pytest
from agent_env.env.env import Env
from agent_env.env.envs.mcp_server import MCPServerEnv
from agent_env.task_step.task_steps.deploy_env import DeployEnvTaskStep

from broker.sources.agentenv.whereabouts import run_elsewhere


class OwnEnv:
    pass


@pytest.mark.parametrize(
    ("env_ids", "sandbox", "is_elsewhere"),
    [
        (["own"], None, False),
        (["own"], "local", False),
        (["own"], "modal", True),
        (["own", "docker"], "local", True),
        (["missing"], None, True),
    ],
)
def test_only_a_bundles_own_classes_on_this_host_can_be_measured(monkeypatch, env_ids, sandbox, is_elsewhere):
    stored = {"own": OwnEnv(), "docker": object.__new__(MCPServerEnv)}
    monkeypatch.setattr(Env, "get", lambda env_id, _: stored[env_id])
    steps = [DeployEnvTaskStep.from_dict({"id": each, "type": "deploy_env", "env_id": each}) for each in env_ids]
    assert run_elsewhere([SimpleNamespace(steps=steps)], sandbox) == is_elsewhere
