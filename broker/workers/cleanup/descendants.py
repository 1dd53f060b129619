"""How a worker's descendants are told from every other process, even when the worker and its broker are dead.

Each inherits two tags. One is a variable, which a process loses if it is started with variables of its own. The other
is its limit on file locks, set to a huge number that is made from the worker's id. Linux does not enforce that limit,
and hands it on through every fork and exec, whatever the child's variables, folder, session or parent become.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

TAG_VARIABLE = "EPISODE_BROKER_WORKER_ID"
_SOFT_LIMIT = re.compile(rb"^Max file locks +(\d+)", re.MULTILINE)


def set_limit_tag(pid: int, worker_id: str) -> None:
    """Does nothing on a system that lacks the limit, or has capped it."""
    if psutil.LINUX:
        with contextlib.suppress(psutil.Error, OSError, ValueError):
            process = psutil.Process(pid)
            _, hard = process.rlimit(psutil.RLIMIT_LOCKS)
            process.rlimit(psutil.RLIMIT_LOCKS, (_number(worker_id), hard))


def has_limit_tag(pid: int, worker_id: str) -> bool:
    try:
        limits = Path(f"/proc/{pid}/limits").read_bytes()  # unlike `prlimit`, this works for a child that changed user
    except OSError:
        return False
    found = _SOFT_LIMIT.search(limits)
    return found is not None and int(found[1]) == _number(worker_id)


def is_tagged(process: psutil.Process, worker_id: str) -> bool:
    return has_limit_tag(process.pid, worker_id) or process.environ().get(TAG_VARIABLE) == worker_id


@contextlib.contextmanager
def tagging(worker_id: str) -> Iterator[None]:
    """Tags this process, and so all that it starts, for the length of the block."""
    this = psutil.Process()
    before = this.rlimit(psutil.RLIMIT_LOCKS) if psutil.LINUX else None
    os.environ[TAG_VARIABLE] = worker_id
    set_limit_tag(this.pid, worker_id)
    try:
        yield
    finally:
        os.environ.pop(TAG_VARIABLE, None)
        if before and has_limit_tag(this.pid, worker_id):
            psutil.Process().rlimit(psutil.RLIMIT_LOCKS, before)


def _number(worker_id: str) -> int:
    digest = hashlib.sha256(os.fsencode(worker_id)).digest()
    return 2**62 + int.from_bytes(digest[:7])
