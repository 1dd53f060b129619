"""The broker that an exported server runs for itself, and the Python environment that it runs in.

Gym forces its own version of `openai` on every server, and before Gym 0.6 that excludes AgentEnv. So the broker,
its workers and the bundle get an environment of their own. It lies inside the server's, and goes wherever that goes.
"""

import fcntl
import subprocess
import sys
from pathlib import Path

from broker.console.options import read_bytes
from broker.episodes import BrokerError


def serve_arguments(source: str, settings: object, bundle: str = "") -> list[str]:
    """The arguments of `episode-broker serve` for a source and a table of options."""
    return [*flags_for(settings), "--", f"{bundle}={source}" if bundle else source]


def flags_for(settings: object) -> list[str]:
    if not isinstance(settings, dict):
        raise BrokerError("`serve` in the server's block must be a table of options, such as {capacity: 8}.")
    return [_flag(str(key), value) for key, value in settings.items() if value is not None]


def _flag(key: str, value: object) -> str:
    name = key.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value}"


def build_venv(venv: Path, requirements: Path, *, reuse: bool) -> None:
    """With `reuse`, one that was built from the same requirements is left alone, so that no index is needed."""
    wanted = read_bytes(requirements, "the broker's requirements")
    built_from = venv / "built-from.txt"

    def is_ready() -> bool:
        return reuse and built_from.exists() and built_from.read_bytes() == wanted

    if is_ready():  # before the lock, because an image's files may be read-only
        return
    try:
        venv.mkdir(parents=True, exist_ok=True)
        with open(venv / "build.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # jobs that share a disk start at once
            if is_ready():
                return
            print(f"building the broker's environment in {venv}", flush=True)
            built_from.unlink(missing_ok=True)
            _uv(requirements, "venv", "--allow-existing", f"--python={sys.executable}", str(venv))
            _uv(requirements, "pip", "install", f"--python={venv}", f"--requirements={requirements.name}")
            built_from.write_bytes(wanted)
    except OSError as error:
        raise BrokerError(
            f"cannot build the broker's environment: {error.filename or venv}: {error.strerror}. "
            "It needs uv on PATH, and a writable folder."
        ) from None


def _uv(requirements: Path, *arguments: str) -> None:
    # In the server's folder, uv reads the server's pyproject.toml and not that of a checkout above it.
    if subprocess.run(["uv", "--quiet", *arguments], cwd=requirements.parent).returncode:
        raise BrokerError(f"uv could not install {requirements}. Its own error is above.")
