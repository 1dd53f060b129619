"""Runs the real NeMo Gym on exported servers: on loopback, on free ports, with telemetry off, leaving nothing behind.

with scripted_model() as model, running_gym(root, ["resources_servers/workshop/configs/workshop.yaml"], model) as gym:
    rollouts = gym.collect(rows, "--agent", "workshop_simple_agent").rollouts
"""

import json
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from broker.episodes import BrokerError
from examples.ports import free_port, port_block
from examples.session import Session, session
from gym_facade.export.names import Names

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "WANDB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
_MODEL_CONFIG = "responses_api_models/openai_model/configs/openai_model.yaml"
_GYMS_OWN = (
    "responses_api_agents/simple_agent",
    "responses_api_models/openai_model",
    "responses_api_models/vllm_model",
    "environment_servers/legacy_agent",
    "environment_servers/single_agent_turn",
)


@dataclass(frozen=True)
class Ground:
    """What a Gym stands on: a Ray of its own, and a folder in which its own servers all share `venv`."""

    venv: Path
    scratch: Path
    environment: dict[str, str]
    ray: Session
    ray_address: str

    @property
    def settings(self) -> dict[str, object]:
        """For Gym's config."""
        return {"skip_venv_if_present": "true", "uv_venv_dir": self.scratch / "venvs"}

    def venv_of(self, server: str) -> Path:
        return self.scratch / "venvs" / server / ".venv"

    def share_venv_with(self, server: str) -> None:
        """Gym then builds none for it."""
        self.venv_of(server).parent.mkdir(parents=True)
        self.venv_of(server).symlink_to(self.venv)

    def run(self, name: str, command: Sequence[object], cwd: Path) -> AbstractContextManager[Session]:
        log = self.scratch / f"{secrets.token_hex(4)}.log"
        return session(name, command, log, cwd, self.environment)


@dataclass(frozen=True)
class Collected:
    rollouts: list[dict]
    metrics: list[dict]
    """What `/aggregate_metrics` answered, for each agent."""
    path: Path
    """The rollouts file, which lacks the masked ones of the legacy flow."""


@dataclass(frozen=True)
class Gym:
    ground: Ground
    root: Path
    head_port: int
    session: Session
    config: Sequence[str]
    """The arguments that say which servers it runs."""

    def collect(self, rows: Sequence[dict], *routing: str, progress: Callable[[int], None] | None = None) -> Collected:
        """`gym eval run`. `progress` is told, again and again, how many rollouts have ended."""
        folder = Path(tempfile.mkdtemp(dir=self.ground.scratch))
        given = folder / "rows.jsonl"
        given.write_text("".join(json.dumps(row) + "\n" for row in rows))
        output = folder / "rollouts.jsonl"
        masked = folder / "rollouts_failures.jsonl"
        output.touch()
        masked.touch()
        command = [self.ground.venv / "bin/gym", "eval", "run", "--no-serve", "-i", given, "-o", output, *routing]
        command += ["+disable_health_check=true", *_head(self.head_port)]
        with self.ground.run("gym eval run", command, self.root) as run:

            def finished() -> bool:
                if progress:
                    progress(sum(path.read_bytes().count(b"\n") for path in (output, masked)))
                return run.popen.poll() == 0

            run.wait_for(finished)
        rollouts = sorted(read_rows(output) + read_rows(masked), key=lambda rollout: rollout["_ng_task_index"])
        if len(rollouts) != len(rows):
            raise run.failure(f"collected {len(rollouts)} of {len(rows)} rollouts")
        return Collected(rollouts, json.loads((folder / "rollouts_aggregate_metrics.json").read_text()), output)

    def reverify(self, collected: Collected) -> list[dict]:
        """`gym eval reverify`, which starts servers of its own."""
        output = Path(tempfile.mkdtemp(dir=self.ground.scratch), "again.jsonl")
        inputs = collected.path.with_name("rollouts_materialized_inputs.jsonl")
        command = [self.ground.venv / "bin/gym", "eval", "reverify", "--inputs", inputs, "--rollouts", collected.path]
        command += ["-o", output, *self.config, *_head(free_port())]
        with self.ground.run("gym eval reverify", command, self.root) as run:
            run.wait_for(lambda: run.popen.poll() == 0)
        rollouts = read_rows(output) + read_rows(output.with_name("again_failures.jsonl"))
        return sorted(rollouts, key=lambda rollout: rollout["_ng_task_index"])


def read_rows(path: Path) -> list[dict]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


@contextmanager
def prepared_ground(venv: Path, environment: Mapping[str, str]) -> Iterator[Ground]:
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        # We are a background job. Gym would inherit that, and it stops in good order on no other signal.
        signal.signal(signal.SIGINT, lambda *_: None)
    with ExitStack() as stack:
        # A short name, because Ray's sockets go in it and their paths are limited to about 100 bytes.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gym", dir="/tmp")))
        # To build an environment, Gym needs the very Python that it runs on, and uv.
        folders = [venv / "bin", (venv / "bin/python").resolve().parent, Path(sys.executable).parent]
        ours = {
            "PATH": os.pathsep.join([*map(str, folders), *os.get_exec_path()]),
            "PYTHONUNBUFFERED": "1",
            "UV_PYTHON_DOWNLOADS": "never",
            "RAY_ADDRESS": "",
            "RAY_TMPDIR": str(scratch),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
        }
        variables = {**os.environ, **QUIET, **ours, **environment}
        ground = Ground(venv, scratch, variables, *_start_ray(venv, scratch, variables, stack))
        for server in _GYMS_OWN:
            ground.share_venv_with(server)
        yield ground


# Ray gives its agents a fixed number of seconds to start, which a busy machine can miss.
@retry(retry=retry_if_exception_type(BrokerError), stop=stop_after_attempt(3), reraise=True)
def _start_ray(venv: Path, scratch: Path, environment: dict[str, str], stack: ExitStack) -> tuple[Session, str]:
    address = scratch / "ray-address"
    address.touch()
    command = [venv / "bin/python", "-P", Path(__file__).with_name("private_ray.py"), address]
    ray = stack.enter_context(session("Ray", command, scratch / "ray.log", scratch, environment))
    ray.wait_for(address.read_text)
    return ray, address.read_text()


@contextmanager
def running_gym(
    root: Path,
    configs: Sequence[str],
    model_url: str,
    *overrides: str,
    venv: Path = Path(sys.prefix),
    prebuilt: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> Iterator[Gym]:
    """`gym env start` from `venv`. The servers in `prebuilt` run from it too, and Gym builds the others' own.

    An exported resources server stands there for its whole export.
    """
    with prepared_ground(venv, environment or {}) as ground, port_block() as ports:
        for server in prebuilt:
            ground.share_venv_with(server)
            kind, name = server.split("/")
            if kind == "resources_servers":
                ground.share_venv_with(Names(name).agent_folder)
                ground.share_venv_with(Names(name).environment_folder)
        settings = ground.settings | {
            "port_range_low": ports[0],
            "port_range_high": ports[-1],
            "ray_head_node_address": ground.ray_address,
            "policy_base_url": model_url,
            "policy_api_key": "none",
            "policy_model_name": "scripted",
        }
        port = free_port()
        config = [f"--config={path}" for path in (*configs, _MODEL_CONFIG)]
        config += [*(f"+{key}={value}" for key, value in settings.items()), *overrides]
        command = [venv / "bin/gym", "env", "start", *config, *_head(port)]
        with ground.run("gym env start", command, root) as started:
            started.wait_for(lambda: "servers ready!" in started.output)  # only Gym 0.7 has a route that says so
            yield Gym(ground, root, port, started, config)


def _head(port: int) -> list[str]:
    return ["+head_server.host=127.0.0.1", f"+head_server.port={port}"]
