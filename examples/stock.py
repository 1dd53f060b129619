"""Sets up this process to run a bundle on AgentEnv alone, with no code of the broker's."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

WORKSHOP = Path(__file__).parent / "workshop"


@contextmanager
def stock_agentenv(bundle: Path) -> Iterator[None]:
    """Uses the bundle's own config and classes, and keeps the runs' records in a folder that goes afterwards."""
    config = bundle.resolve() / ".agentenv" / "config.toml"
    if config.is_file():
        os.environ.setdefault("AGENT_ENV_CONFIG", str(config))
        sys.path.append(str(bundle.resolve()))
    sys.dont_write_bytecode = True
    with tempfile.TemporaryDirectory(prefix="agentenv-") as state:
        os.environ["XDG_STATE_HOME"] = state
        os.environ.setdefault("AGENT_ENV_LOCAL_SANDBOX_DIR", f"{state}/sandboxes")
        yield
