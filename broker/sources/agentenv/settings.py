"""Sets AgentEnv up for one bundle. What runs leave goes under `scratch`; what the user has stays in sight."""

import importlib
import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from agent_env.config import get_config, reset_config
from agent_env.config.paths import state_root
from agent_env.store.local_state import ensure_state_dir
from agent_env.store.object_store import LocalFilesystemObjectStore

# AgentEnv imports these during its first episode, which would stall every other one on the event loop.
_LAZY_IMPORTS = (
    "a2a.server.apps",
    "a2a.server.request_handlers",
    "a2a.server.tasks",
    "anyio._backends._asyncio",
    "httpcore",
    "uvicorn.lifespan.on",
    "uvicorn.loops.auto",
    "uvicorn.protocols.http.auto",
    "uvicorn.protocols.websockets.auto",
)


def configure(folder: Path, scratch: Path, sandboxes: Path, modules: Path) -> None:
    for module in _LAZY_IMPORTS:
        importlib.import_module(module)
    # Bytecode would be written into the bundle, and beside the temporary copy of a verifier in every episode.
    sys.dont_write_bytecode = True
    modules.mkdir(parents=True, exist_ok=True)
    sys.path.append(str(modules))
    config = folder / ".agentenv" / "config.toml"
    if config.is_file():
        os.environ["AGENT_ENV_CONFIG"] = os.environ.get("AGENT_ENV_CONFIG") or str(config)
        sys.path.append(str(folder))
    os.environ["AGENT_ENV_LOCAL_SANDBOX_DIR"] = str(sandboxes)
    reset_config()
    _move_state(scratch / "state")
    get_config().sandbox_registry()  # imports every provider


def _move_state(home: Path) -> None:
    # A store keeps the path that it was built with, so these two go on reading the user's registered entities.
    # A bundle's runs write only to the `@local` stores, which are built after the move, once routing is on.
    config = get_config()
    users = state_root()
    config.get_document_store()
    objects = config.get_object_store()
    os.environ["XDG_STATE_HOME"] = str(home)
    ours = state_root()

    # Local sandboxes draw their ports from a counter among the locks. Workers with a counter each could draw the
    # same port, and one's episode would then play in the other's environment.
    ensure_state_dir(users / "locks")
    ensure_state_dir(ours / "document_store")
    (ours / "locks").unlink(missing_ok=True)
    (ours / "locks").symlink_to(users / "locks")

    # The user's `@local` entities are copied. Their files stay where they are, which only a local store can read.
    entities = Path("document_store", "local.db")
    if (users / entities).is_file() and isinstance(objects, LocalFilesystemObjectStore):
        with closing(sqlite3.connect(users / entities)) as original, closing(sqlite3.connect(ours / entities)) as copy:
            original.backup(copy)
