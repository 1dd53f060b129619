"""Removes what a finished run wrote to AgentEnv's `@local` stores, so that they do not grow with every episode."""

import shutil

from agent_env.a2a_agent.store import A2A_AGENT_INSTANCES_COLLECTION
from agent_env.config import get_config
from agent_env.config.paths import state_root
from agent_env.env.store import ENV_INSTANCES_COLLECTION
from agent_env.providers.env_state.store import ENV_STATE_INSTANCES_COLLECTION
from agent_env.store.document_store import Filter
from agent_env.task.store import TASK_INSTANCES_COLLECTION, TASK_STEP_JOURNAL_COLLECTION
from agent_env.task_step.context import TaskStepContext


def trajectory_prefix(context: TaskStepContext) -> str:
    """Where a run's turns are to be stored: together, so that they can be removed together."""
    return str(get_config().get_object_store().object_url(f"episodes/{context.instance_id}/"))


def prune_run(run_id: str, context: TaskStepContext) -> None:
    prune_deployments(context)
    _delete(TASK_INSTANCES_COLLECTION, instance_id=run_id)
    _delete(TASK_STEP_JOURNAL_COLLECTION, instance_id=run_id)
    _delete("agent_env_a2a_conversations", task_instance_id=run_id)
    # The object store has no way to delete, so its files go directly, each with the note of its media type.
    objects = state_root() / "object_store"
    for root in (objects, objects / ".agentenv-meta"):
        shutil.rmtree(root / "episodes" / run_id, ignore_errors=True)


def prune_deployments(context: TaskStepContext) -> None:
    for agent in context.deployed_agents:
        _delete(A2A_AGENT_INSTANCES_COLLECTION, instance_id=agent.instance_id)
    for env in context.deployed_envs:
        _delete(ENV_INSTANCES_COLLECTION, instance_id=env.instance_id)
        for state_id in getattr(env, "env_state_instance_ids", ()):
            _delete(ENV_STATE_INSTANCES_COLLECTION, instance_id=state_id)


def _delete(collection: str, **ids: str | None) -> None:
    if all(ids.values()):
        store = get_config().local_namespace_document_store()
        while store.delete(collection, Filter.of(**ids)):  # one document a call
            pass
