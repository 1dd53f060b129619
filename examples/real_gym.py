"""Runs the real NeMo Gym on exported servers: on loopback, on free ports, with telemetry off, leaving nothing behind.

with scripted_model() as model, running_gym(root, ["resources_servers/workshop/configs/workshop.yaml"], model) as gym:
    rollouts = gym.collect(rows, "--agent", "workshop_simple_agent").rollouts
"""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import psutil
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from broker.episodes import BrokerError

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
    "environment_servers/legacy_agent",
    "environment_servers/single_agent_turn",
)
_PATIENCE = 600
_STOP_SECONDS = 60


@dataclass(frozen=True)
class Collected:
    rollouts: list[dict]
    metrics: list[dict]
    """What `/aggregate_metrics` answered, for each agent."""


@dataclass(frozen=True)
class Gym:
    root: Path
    scratch: Path
    command: Path
    environment: dict[str, str]
    head_port: int

    def collect(self, rows: Sequence[dict], *routing: str, progress: Callable[[int], None] | None = None) -> Collected:
        """`gym eval run`. `progress` is told, again and again, how many rollouts have ended."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        given, output = folder / "rows.jsonl", folder / "rollouts.jsonl"
        given.write_text("".join(json.dumps(row) + "\n" for row in rows))
        output.touch()
        arguments = ["eval", "run", "--no-serve", "--no-health-check", "-i", given, "-o", output, *routing]
        with self.process("gym eval run", [self.command, *arguments, self.head], folder / "log") as run:

            def finished() -> bool:
                if progress:
                    progress(output.read_bytes().count(b"\n"))
                return run.popen.poll() == 0

            run.wait_for(finished)
        rollouts = sorted(read_rows(output), key=lambda rollout: rollout["_ng_task_index"])
        if len(rollouts) != len(rows):
            raise run.failure(f"collected {len(rollouts)} of {len(rows)} rollouts")
        return Collected(rollouts, json.loads((folder / "rollouts_aggregate_metrics.json").read_text()))

    @property
    def head(self) -> str:
        return f"+head_server.port={self.head_port}"

    def is_ready(self) -> bool:
        connection = HTTPConnection("127.0.0.1", self.head_port, timeout=30)
        try:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()

    @contextmanager
    def process(self, name: str, command: Sequence[object], log: Path) -> Iterator["_Process"]:
        """In a session of its own, so that Ctrl-C reaches only us, and we stop things in order."""
        with log.open("wb") as output:
            popen = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=self.root,
                env=self.environment,
                start_new_session=True,
            )
        started = _Process(name, popen, log)
        try:
            yield started
        finally:
            started.stop()


@dataclass(frozen=True)
class _Process:
    name: str
    popen: subprocess.Popen
    log: Path

    def wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while True:
            status = self.popen.poll()
            if condition():
                return
            if status is not None or time.monotonic() > deadline:
                raise self.failure("took too long" if status is None else f"ended with status {status}")
            time.sleep(0.2)

    def failure(self, what: str) -> BrokerError:
        lines = self.log.read_text(errors="replace").splitlines()
        # When one server fails Gym interrupts the others, whose tracebacks would bury the cause.
        told = [line for line in lines if not line.startswith(("  ", "INFO:"))]
        print("\n".join(told[-100:]), file=sys.stderr)
        return BrokerError(f"{self.name} {what}. The end of its log is above.")

    def stop(self) -> None:
        family = set()
        for process in psutil.process_iter():  # by session, because one that failed may have left orphans
            with suppress(psutil.NoSuchProcess, ProcessLookupError, PermissionError):
                if os.getsid(process.pid) == self.popen.pid:
                    family |= {process, *process.children(recursive=True)}
        self.popen.send_signal(signal.SIGINT)
        self.popen.stdin.close()
        deadline = time.monotonic() + _STOP_SECONDS
        while (family := set(filter(_is_running, family))) and time.monotonic() < deadline:
            time.sleep(0.1)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.popen.wait()


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_rows(path: Path) -> list[dict]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


# Ray gives its agents a fixed number of seconds to start, which a busy machine can miss.
@retry(retry=retry_if_exception_type(BrokerError), stop=stop_after_attempt(3), reraise=True)
def _start_ray(gym: Gym, stack: ExitStack) -> str:
    address = gym.scratch / "ray-address"
    address.touch()
    command = [sys.executable, "-P", Path(__file__).with_name("private_ray.py"), address]
    stack.enter_context(gym.process("Ray", command, gym.scratch / "ray.log")).wait_for(address.read_text)
    return address.read_text()


@contextmanager
def running_gym(
    root: Path,
    configs: Sequence[str],
    model_url: str,
    *overrides: str,
    venv: Path = Path(sys.prefix),
    build: bool = False,
    environment: Mapping[str, str] | None = None,
) -> Iterator[Gym]:
    """`gym env start` from `venv`, which its servers share. With `build`, Gym builds the exported servers' own."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        # We are a background job. Gym would inherit that, and it stops in good order on no other signal.
        signal.signal(signal.SIGINT, lambda *_: None)
    with ExitStack() as stack:
        # A short name, because Ray's sockets go in it and their paths are limited to about 100 bytes.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gym", dir="/tmp")))
        exported = [] if build else [path.relative_to(root) for path in root.glob("resources_servers/*")]
        for server in (*_GYMS_OWN, *exported):
            (scratch / "venvs" / server).mkdir(parents=True)
            (scratch / "venvs" / server / ".venv").symlink_to(venv)
        ours = {
            "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "RAY_ADDRESS": "",
            "RAY_TMPDIR": str(scratch),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
        }
        gym = Gym(root, scratch, venv / "bin/gym", {**os.environ, **QUIET, **ours, **(environment or {})}, _free_port())

        settings = {
            "ray_head_node_address": _start_ray(gym, stack),
            "policy_base_url": model_url,
            "policy_api_key": "none",
            "policy_model_name": "scripted",
            "skip_venv_if_present": "true",
            "uv_venv_dir": scratch / "venvs",
        }
        command = [gym.command, "env", "start", *(f"--config={config}" for config in (*configs, _MODEL_CONFIG))]
        command += [gym.head, *(f"+{key}={value}" for key, value in settings.items()), *overrides]
        stack.enter_context(gym.process("gym env start", command, scratch / "gym.log")).wait_for(gym.is_ready)
        yield gym
