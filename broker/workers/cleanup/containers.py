"""Removes the Docker containers and networks of a dead worker's sandboxes, which no signal of ours reaches.

Only a sandbox's folder tells which they are, and only AgentEnv knows how to read it. So that is done in a process of
its own, and only on a host that has Docker.
"""

import logging
import shutil
import subprocess
import sys
from pathlib import Path

TIMEOUT = 120.0

log = logging.getLogger(__name__)


def remove_containers(files: Path) -> bool:
    """Given a worker's files. Returns whether they may go."""
    root = files / "sandboxes"
    if not (any(root.glob("agent-env-local-*")) and shutil.which("docker")):
        return True
    command = [sys.executable, "-P", "-m", "broker.sources.agentenv.sandboxes", str(root.absolute())]
    try:
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT, check=True)
    except subprocess.CalledProcessError as error:
        cause = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    else:
        return True
    log.warning("the containers of %s could not be removed, so it is kept for the next start: %s", root, cause)
    return False
