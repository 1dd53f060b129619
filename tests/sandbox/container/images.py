"""A cache that holds the tests' base image and can pull no other, and images that are built on it."""

import fcntl
import subprocess

from broker.sandbox.container.image import build_image
from broker.sandbox.options import SandboxOptions
from tests.sandbox.fork.images import write_files
from tests.stack import BIN, ROOT

BASE_ARCHIVE = ROOT / ".tools/base.tar"
"""Written by scripts/containers.sh."""
_NO_REGISTRY = 'unqualified-search-registries = []\n[[registry]]\nprefix = "*.io"\nblocked = true\n'


def without_registries(folder):
    """Variables that put the cache in `folder`."""
    folder.mkdir(exist_ok=True)
    config = folder / "registries.conf"
    if not config.exists():
        config.write_text(_NO_REGISTRY)
    return {"XDG_CACHE_HOME": str(folder), "CONTAINERS_REGISTRIES_CONF": str(config)}


def cache_with_base(folder, environment, through=()):
    """As `without_registries`. Any number of processes may ask for one folder."""
    folder.mkdir(exist_ok=True)
    with open(folder / "base.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        variables = without_registries(folder)
        if not (folder / "loaded").exists():
            command = [*through, BIN / "episode-broker", "build", f"--load={BASE_ARCHIVE}"]
            subprocess.run(command, env=environment | variables, check=True, stdout=subprocess.DEVNULL)
            (folder / "loaded").touch()
    return variables


async def image_of(folder, *lines, base="debian:bookworm-slim", files=(), **options):
    write_files(folder, {"Dockerfile": "\n".join([f"FROM {base}", *lines, ""]), **dict(files)})
    return await build_image(folder, SandboxOptions(**options), name="Dockerfile")


async def said(sandbox, script, **options):
    """What a script prints, which must succeed."""
    status, output = await sandbox.run(["bash", "-ec", script], **options)
    assert status == 0, output
    return output.decode().strip()
