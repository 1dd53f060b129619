"""What a host lacks for a sandbox, in one line with the fix."""

import errno
import shutil
from pathlib import Path

from broker.episodes import BrokerError

_PACKAGES = {"bwrap": "bubblewrap"}
"""Where a program's has another name."""
_SWITCHES = {
    "user.max_user_namespaces": "0",
    "user.max_mnt_namespaces": "0",
    "user.max_pid_namespaces": "0",
    "user.max_ipc_namespaces": "0",
    "user.max_net_namespaces": "0",
    "kernel.unprivileged_userns_clone": "0",
    "kernel.apparmor_restrict_unprivileged_userns": "1",
}
"""Each setting of the kernel's, with the value that forbids it."""
_OF_THE_HOST = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOSPC, errno.ENOSYS)


def require(*programs: str) -> None:
    missing = [program for program in programs if not shutil.which(program)]
    if missing:
        packages = " and ".join(_PACKAGES.get(program, program) for program in missing)
        raise BrokerError(f"containers need {' and '.join(missing)}, which this host lacks. Install {packages}.")


def refusal(error: OSError) -> BrokerError:
    """Why a helper could not make its namespaces."""
    if error.errno not in _OF_THE_HOST:
        return BrokerError(f"an episode's files cannot be laid out ({error}). Correct that, or use another sandbox.")
    cause = "It allows no user namespaces, or hides part of /proc, as most containers do. Run the worker elsewhere"
    for name, forbidding in _SWITCHES.items():
        setting = Path("/proc/sys", *name.split("."))
        if setting.exists() and setting.read_text().strip() == forbidding:
            cause = f"Its {name} is {forbidding}. Have that changed"
            break
    return BrokerError(f"this host does not let episodes be separated ({error}). {cause}, or use another sandbox.")
