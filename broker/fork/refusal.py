"""Says why this host would not separate episodes, and what to do about it."""

import errno
from pathlib import Path

from broker.episodes import BrokerError

_SWITCHES = {
    "user.max_user_namespaces": "0",
    "user.max_mnt_namespaces": "0",
    "user.max_pid_namespaces": "0",
    "user.max_ipc_namespaces": "0",
    "kernel.unprivileged_userns_clone": "0",
    "kernel.apparmor_restrict_unprivileged_userns": "1",
}
"""Each setting of the kernel's, with the value that forbids it."""
_OF_THE_HOST = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOSPC, errno.ENOSYS)


def refusal(number: int | None, error: str) -> BrokerError:
    if number not in _OF_THE_HOST:
        return BrokerError(f"the image's files cannot be laid out ({error}). Change its Dockerfile, or use Docker.")
    cause = "It allows no user namespaces, or hides part of /proc, as most containers do. Run the worker elsewhere"
    for name, forbidding in _SWITCHES.items():
        setting = Path("/proc/sys", *name.split("."))
        if setting.exists() and setting.read_text().strip() == forbidding:
            cause = f"Its {name} is {forbidding}. Have that changed"
            break
    return BrokerError(f"this host does not let episodes be separated ({error}). {cause}, or use another sandbox.")
