"""A bundle's splits and tasks, in the order that `agent_env.openenv` serves them.

A task's id is its name in the bundle. AgentEnv's own id holds the folder's path, which differs from host to host.
"""

import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from agent_env.bundle import BundleKind, parse_bundle, prepare_bundle
from agent_env.bundle.installed import locate_bundle
from agent_env.task import EpisodeError, EpisodeSpec
from agent_env.task import Task as AgentEnvTask

from broker.console.logs import opening_log
from broker.episodes import EVERY_SPLIT, BrokerError, Task
from broker.sources.agentenv.lanes import lane_of, warn_of_unknown_version
from broker.sources.reward import Reward
from broker.sources.task_digest import digest_of_definition

# Stands for any folder's path in the ids of its entities, so that every copy of a bundle has the same toolsets.
_ID_ROOT = "@local/episode-broker/bundle"
_TOOL_FIELDS = ("type", "env_id", "env_version", "env_ids", "agent_name", "role", "action", "tools", "triggers")
_MANY_TASKS = 500
_PROGRESS_SECONDS = 2


def locate(source: str) -> tuple[Path, str]:
    """The folder that `source` names, and the root of its entities' ids."""
    folder, id_root = locate_bundle(source)
    folder = folder.expanduser().resolve()
    if not folder.is_dir():
        raise BrokerError(f'there is no folder "{source}". Give the path of a bundle, or the name of an installed one.')
    return folder, id_root or _ID_ROOT


def scoring_steps(task: AgentEnvTask) -> list[str]:
    return [step.id for step in task.steps if getattr(step, "verifier_id", None)]


class PreparedBundle:
    """A bundle written to AgentEnv's stores. Namespace routing must be on."""

    def __init__(self, folder: Path, id_root: str, sandbox: str | None, reward: Reward, *, episode_api: bool) -> None:
        entries = parse_bundle(folder, id_root=id_root).entries
        evals = [entry.name for entry in entries if entry.kind is BundleKind.EVAL]
        if EVERY_SPLIT in evals:
            raise BrokerError(f'the eval "{EVERY_SPLIT}" has the name of the split that holds every task. Rename it.')
        written_steps = {entry.name: entry.config for entry in entries if entry.kind is BundleKind.TASK}
        names = list(written_steps)
        progress = _progress(folder.name, len(names))
        prepared = prepare_bundle(
            folder, tasks=names, evals=evals, sandbox=sandbox, on_progress=progress, id_root=id_root, played=True
        )

        playable: dict[str, Task] = {}
        refusals = []
        skilled = set()
        self._originals = {entry.name: original for entry, original in prepared.tasks}
        for name, original in self._originals.items():
            try:
                playable[original.id] = _describe(name, original, written_steps[name], reward, episode_api=episode_api)
            except EpisodeError as refusal:
                refusals.append(str(refusal).replace(original.id, name))
                continue
            if step := _step_with_skills(original):
                skilled.add(original.id)
                refusals.append(f"task {name!r} gives the model skills in step {step!r}, which a row cannot show it")
        if len(playable) == len(skilled):
            why = refusals[0] if refusals else "it has none"
            raise BrokerError(f'no task of "{folder}" can be played: {why}. Add a task that prompts one agent.')
        for why in refusals:
            opening_log.warning("left out: %s", why)
        if not episode_api:
            warn_of_unknown_version()

        splits = {EVERY_SPLIT: list(playable)}
        splits |= {split.entry.name: [task.id for task in split.references] for split in prepared.plan.evals}
        self.tasks: list[Task] = []
        for split, ids in splits.items():
            # A task with skills keeps its index, as upstream and in rows that were exported with it.
            for index, each in enumerate(each for each in ids if each in playable):
                if each not in skilled:
                    self.tasks.append(replace(playable[each], split=split, index=index))

    def original(self, task: Task) -> AgentEnvTask:
        return self._originals[task.task_id]


def _progress(bundle: str, tasks: int) -> Callable[[str], None]:
    """Takes AgentEnv's lines: one for each thing that it has written, and one before each long wait."""
    written = 0
    said_at = time.monotonic()
    if tasks >= _MANY_TASKS:
        opening_log.info('opening "%s": reading %s tasks', bundle, f"{tasks:,}")

    def hear(line: str) -> None:
        nonlocal written, said_at
        if "can take minutes" in line:
            opening_log.info('opening "%s": %s', bundle, line)
        written += line.startswith("tasks/")
        if tasks >= _MANY_TASKS and written and time.monotonic() - said_at >= _PROGRESS_SECONDS:
            said_at = time.monotonic()
            opening_log.info('opening "%s": %s of %s tasks are stored', bundle, f"{written:,}", f"{tasks:,}")

    return hear


def _step_with_skills(task: AgentEnvTask) -> str | None:
    """AgentEnv names a skill's file only once the agent's sandbox is up, and the row has been written by then."""
    prompted = {getattr(step, "agent_name", None) for step in task.steps if step.type == "prompt_agent"}
    for step in task.steps:
        gives_skills = step.type == "add_skills" or getattr(step, "skills", None)
        if gives_skills and getattr(step, "agent_name", None) in prompted:
            return step.id
    return None


def _describe(name: str, original: AgentEnvTask, written_steps: object, reward: Reward, *, episode_api: bool) -> Task:
    prompts = EpisodeSpec.from_task(original).prompts
    first_prompt, first_system_prompt = prompts[0]
    steps = [step.to_dict() for step in original.steps]
    try:
        reward.check(scoring_steps(original))
    except BrokerError as error:
        raise BrokerError(f'in task "{name}", {error}') from None
    # A simulated user decides as it goes how long a conversation lasts.
    open_ended = any(step.get("max_conversation_turns", 1) > 1 for step in steps)
    # Prompts, data and verifiers differ from task to task. What is deployed, and for whom, decides the tools.
    deploys = [[*(step.get(field) for field in _TOOL_FIELDS), bool(step.get("skills"))] for step in steps]
    return Task(
        split="",
        index=0,
        task_id=name,
        prompt=first_prompt,
        system_prompt=first_system_prompt or "",
        toolset=hashlib.sha256(json.dumps(deploys, sort_keys=True).encode()).hexdigest()[:16],
        turns=0 if open_ended else len(prompts),
        lane=lane_of(original.steps, episode_api=episode_api),
        # The steps as their file has them: AgentEnv fills in random ids, and defaults that change with its version.
        digest=digest_of_definition([written_steps, first_prompt, first_system_prompt or ""]),
    )
