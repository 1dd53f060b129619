"""What Python's own image and Docker give a build before its first line. The image itself is never fetched."""

import platform
import re
from pathlib import PurePosixPath

from broker.sandbox.fork.steps import CannotFollow

NAME = re.compile(
    r"(.*/library/|library/|([^/]*[.:][^/]*|localhost)/)?python(:(?P<version>\d+\.\d+)?[\w.-]*)?(@sha256:\w+)?"
)
"""On Docker Hub or a mirror of it. An `OWNER/python` is another image."""

VARIABLES = {"PATH": "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"}
UNKNOWN_VARIABLES = ("PYTHON_VERSION", "PYTHON_SHA256", "GPG_KEY", "LANG", "HOSTNAME", "OLDPWD")
"""The image or its shell may set these, to values that cannot be known here."""

_ARCH = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
PLATFORM_ARGS = {
    side + part: value
    for side in ("BUILD", "TARGET")
    for part, value in {"PLATFORM": f"linux/{_ARCH}", "OS": "linux", "ARCH": _ARCH, "VARIANT": ""}.items()
}

FOLDERS = (
    *("/etc", "/home", "/media", "/mnt", "/opt", "/root", "/run", "/srv", "/tmp"),
    *("/var/cache", "/var/lib", "/var/local", "/var/log", "/var/mail", "/var/opt", "/var/spool", "/var/tmp"),
)
PROGRAM_FOLDERS = ("/bin", "/sbin", "/usr/bin", "/usr/sbin")
SYSTEM_FOLDERS = (
    *PROGRAM_FOLDERS,
    *(
        "/lib",
        "/usr",
        "/usr/include",
        "/usr/lib",
        "/usr/libexec",
        "/usr/share",
        "/usr/src",
        "/etc/ssl",
        "/etc/ssl/certs",
    ),
    *("/usr/local", "/usr/local/bin", "/usr/local/sbin", "/usr/local/etc", "/usr/local/include", "/usr/local/lib"),
    *("/usr/local/share", "/usr/local/share/ca-certificates", "/usr/local/src"),
)
"""A build makes these only as it needs them: the host's may serve, and cost one mount as long as they are whole."""

_PYTHONS_FILES = re.compile(
    r"^/usr/local/lib/python|^/(opt/)?\.?venv/lib/|/\.local/lib/python|(^/etc|/\.?pip)/pip\.conf$"
)


def refuse_if_pythons(path: PurePosixPath) -> None:
    """Our Python and its packages lie outside the image's files, so a change to these would have no effect."""
    if _PYTHONS_FILES.search(str(path)):
        raise CannotFollow(
            f"with --sandbox fork, Python and pip do not read {path}. Get that effect from pip install and its options"
        )
