"""Which tasks take the fast lane: those that it is known to play just as the episode API does.

Everything here is a list of what is allowed. A version, step or field that is not listed takes the episode API.
To list a new one, read what AgentEnv does with it, and add a case to tests/sources/test_lanes.py.
"""

import functools
from collections.abc import Sequence
from importlib import metadata
from itertools import pairwise

from agent_env.task_step.task_step import TaskStep
from agent_env.task_step.task_steps.apply_server_config import ApplyServerConfigStep
from agent_env.task_step.task_steps.deploy_agent import DeployAgentTaskStep
from agent_env.task_step.task_steps.deploy_env import DeployEnvTaskStep
from agent_env.task_step.task_steps.prompt_agent import PromptAgentTaskStep
from agent_env.task_step.task_steps.verifiers.agent_prompt_response_verifier import AgentPromptResponseVerifierTaskStep
from agent_env.task_step.task_steps.verifiers.aggregate_verifiers import AggregateVerifiersTaskStep
from agent_env.task_step.task_steps.verifiers.env_outcome_verifier import EnvOutcomeVerifierTaskStep

from broker.console.logs import opening_log
from broker.episodes import FAST_LANE

KNOWN_VERSIONS = {"agentenv-framework": ("0.9.1364",), "agentenv-framework-protocol": ("0.1.379",)}
"""The `agentenv` extra installs the last of them."""

_OF_EVERY_STEP = "id type version fail_task_on_error depends_on"
_FIELDS = {
    # These steps are AgentEnv's own in both lanes.
    DeployEnvTaskStep: """env_id env_version artifact_id artifact_version ttl_seconds disk_size_gb gateway_mode cpu
        memory_mb sandbox_type env_state_type env_state_instance_id metadata""",
    ApplyServerConfigStep: "env_id directives timeout_seconds tolerate_unadvertised",
    EnvOutcomeVerifierTaskStep: "verifier_id env_id file_artifact_id file_artifact_version score_aggregator prompt_id",
    AgentPromptResponseVerifierTaskStep: "verifier_id prompt_id criteria score_aggregator",
    AggregateVerifiersTaskStep: "verifier_id verifier_ids score_aggregator",
    # Of these two, the fast lane follows the first line. The rest sets up a real agent, and both lanes ignore it.
    DeployAgentTaskStep: """agent_name env_ids env_step_id system_prompt
        a2a_agent_id a2a_agent_version agent_description env_vars litellm_base_url network_policy enable_docker
        sandbox_type ttl_seconds disk_size_gb cpu memory_mb metadata""",
    PromptAgentTaskStep: """agent_name prompt prompt_id system_prompt context_id
        model model_params effort harness max_turns max_thinking_tokens timeout_seconds poll_interval_seconds
        user_agent_timeout_seconds""",
}
"""The fields that may have any value. Every other must be empty, or as in `_DEFAULTS`."""
_FREE = {kind: frozenset(f"{_OF_EVERY_STEP} {fields}".split()) for kind, fields in _FIELDS.items()}
_DEFAULTS = {"max_conversation_turns": 1, "user_agent_name": PromptAgentTaskStep.DEFAULT_USER_AGENT_NAME}
_EMPTY: tuple[object, ...] = (None, [], {})


def lane_of(steps: Sequence[TaskStep], *, episode_api: bool) -> str:
    """`FAST_LANE`, or why a task with these steps takes the episode API."""
    why = "--episode-api is set" if episode_api else unknown_version() or _unknown_step(steps) or _unknown_shape(steps)
    return f"the episode API, because {why}" if why else FAST_LANE


@functools.cache
def unknown_version() -> str:
    """Empty if AgentEnv's internals are the ones that we have read."""
    for package, known in KNOWN_VERSIONS.items():
        installed = metadata.version(package)
        if installed not in known:
            return f"{package} is {installed}, and the fast lane knows only {', '.join(known)}"
    return ""


def warn_of_unknown_version() -> None:
    if why := unknown_version():
        opening_log.warning(
            "every task takes the episode API, at over twice the CPU, because %s. "
            'For the fast lane, install this package again with its "agentenv" extra.',
            why,
        )


def _unknown_step(steps: Sequence[TaskStep]) -> str:
    for step in steps:
        if type(step) not in _FREE:
            return f'step "{step.id}" is a {step.type}'
        for field, value in step.to_dict().items():
            unset = value is False or value in _EMPTY or value == _DEFAULTS.get(field)
            if field not in _FREE[type(step)] and not unset:
                return f'step "{step.id}" sets {field}'
    return ""


def _unknown_shape(steps: Sequence[TaskStep]) -> str:
    for before, step in pairwise(steps):
        if step.depends_on is not None and all(each.task_step_id != before.id for each in step.depends_on):
            return f'step "{step.id}" does not wait for the one before it'
    agent, *prompts = [step for step in steps if isinstance(step, DeployAgentTaskStep | PromptAgentTaskStep)]
    if not isinstance(agent, DeployAgentTaskStep) or agent.agent_name == _DEFAULTS["user_agent_name"]:
        return "its agent is not one that is deployed before its first prompt"
    said = set()
    for step in prompts:
        if not isinstance(step, PromptAgentTaskStep):
            return f'step "{step.id}" deploys a second agent'
        if not step.prompt:
            return f'step "{step.id}" has an empty prompt'
        # AgentEnv finds a turn in a shared conversation by its prompt, and withholds one that it cannot tell apart.
        if step.context_id and (step.context_id, step.prompt) in said:
            return f'step "{step.id}" repeats a prompt in one conversation'
        said.add((step.context_id, step.prompt))
    return ""
