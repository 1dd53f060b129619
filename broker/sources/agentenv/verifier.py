"""AgentEnv's outcome verifier, with the bundle's script run as a module that can be imported.

AgentEnv runs the script under a name that no import finds. Its functions then cannot be pickled, so a verifier could
not hand them to a `multiprocessing` pool or to a spawned child. As in AgentEnv, each run has a fresh module.
"""

import asyncio
import contextlib
import importlib.util
import inspect
import os
import secrets
import sys
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from agent_env.artifact import FileArtifact
from agent_env.task_step.context import PromptResponse, TaskStepContext
from agent_env.task_step.task_steps.verifiers.env_outcome_verifier import EnvOutcomeVerifierTaskStep, aggregate_score
from agent_env.task_step.task_steps.verifiers.run_context import load_run_context

from broker.console.text import describe
from broker.sources.agentenv.grades import plain_criteria
from broker.sources.python.forked_children import end_if_fork


class VerifierExited(Exception):
    """Stands for something that is no `Exception`, so that AgentEnv takes it as the failure of one step."""


class Verifier(EnvOutcomeVerifierTaskStep):
    modules: Path
    """A folder on the import path."""
    load_run: Callable[[TaskStepContext, PromptResponse | None], Awaitable[object]] = staticmethod(load_run_context)
    """Gives the `run` that a script may ask for."""

    async def execute(self, context: TaskStepContext) -> TaskStepContext:
        task = asyncio.current_task()
        assert task
        try:
            returned = await self._verify(context)
        except BaseException as error:
            end_if_fork(error)
            if isinstance(error, Exception) or task.cancelling():
                raise
            raise VerifierExited(describe(error)) from error
        end_if_fork(None)
        results = plain_criteria(returned)
        verification = {"results": results, "score": aggregate_score(results, self.score_aggregator)}
        context.metadata.setdefault("verifications", {})[self.verifier_id] = verification
        return context

    async def _verify(self, context: TaskStepContext) -> Any:
        urls = [env.mcp_url for env in context.deployed_envs if env.env_id == self.env_id]
        if not urls:
            raise RuntimeError(f'environment "{self.env_id}" is not deployed')
        artifact = FileArtifact.get(self.file_artifact_id, self.file_artifact_version)
        script = await asyncio.to_thread(artifact.load)
        with _imported(script, self.modules) as module:
            if "run" not in inspect.signature(module.verify).parameters:
                return await module.verify(urls[0])
            run = await self.load_run(context, self._graded_prompt(context))
            return await module.verify(urls[0], run=run)


@contextlib.contextmanager
def _imported(script: bytes, folder: Path) -> Iterator[ModuleType]:
    path = folder / f"verifier_{secrets.token_hex(8)}.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader and spec.cached
    module = importlib.util.module_from_spec(spec)
    pid = os.getpid()
    try:
        path.write_bytes(script)
        sys.modules[spec.name] = module
        spec.loader.exec_module(module)
        yield module
    finally:
        if os.getpid() == pid:
            sys.modules.pop(spec.name, None)
            path.unlink(missing_ok=True)
            Path(spec.cached).unlink(missing_ok=True)  # a spawned child may have written it
