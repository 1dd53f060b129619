"""Builds the image of a Dockerfile into the cache, once for each content and Python.

    ENTRY/build-*   one attempt. A virtual environment cannot be moved, so it stays where it was built.
    ENTRY/image     a link to the attempt that finished first. Nothing else is ever used.

So a build that is killed is never used, and a file system whose locks do not span hosts costs only time.
"""

import asyncio
import contextlib
import platform
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from broker.console.logs import opening_log
from broker.episodes import BrokerError
from broker.sandbox import cache
from broker.sandbox.fork.follow import Image, follow, image_in
from broker.sandbox.fork.recipe import Recipe, read_recipe
from broker.sandbox.options import SandboxOptions
from broker.sandbox.programs import ProgramFailed, uv

_FORMAT = 2
"""Raise it when the same Dockerfile comes to make another image."""
_OUR_PYTHON = Path(sys.executable).resolve()
_OUR_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_ABANDONED_SECONDS = 24 * 3600


async def build_image(
    context: Path,
    options: SandboxOptions,
    dockerfile: str = "Dockerfile",
    *,
    name: str = "",
    given: Mapping[str, str] | None = None,
) -> Image:
    """`context` holds the Dockerfile and all that it may copy. `name` and `given` are as for `read_recipe`."""
    name = name or str(context / dockerfile)
    recipe = read_recipe((context / dockerfile).read_bytes(), name, given)
    content = await asyncio.to_thread(cache.digest_of, context, dockerfile)
    python = await _python_for(recipe, content)
    entry = _entry(content, python)
    try:
        lock = await cache.use(entry)
        if not _is_built(entry):
            async with cache.building(entry, name, options):
                if not _is_built(entry):
                    await _build(recipe, context, python, entry)
                    await asyncio.to_thread(cache.trim_images, options)
        await asyncio.to_thread(_remove_abandoned)
    except OSError as error:
        raise BrokerError(
            f"an image cannot be built in {entry}: {error}. Set XDG_CACHE_HOME to a folder with room."
        ) from None
    return replace(image_in((entry / "image").resolve(), recipe), lock=lock)


async def _build(recipe: Recipe, context: Path, python: Path, entry: Path) -> None:
    attempt = Path(tempfile.mkdtemp(prefix="build-", dir=entry))
    link = entry / "image"
    try:
        await follow(recipe, context, python, attempt)
        if not link.exists():
            link.unlink(missing_ok=True)  # somebody removed what it led to
        with contextlib.suppress(FileExistsError):
            link.symlink_to(attempt.name)
        opening_log.info("%s: its image is built", recipe.base.file)
    finally:
        if link.resolve() != attempt:
            await asyncio.to_thread(shutil.rmtree, attempt, ignore_errors=True)


def _remove_abandoned() -> None:
    """A younger attempt may be another host's, and still under way."""
    for attempt in cache.images_folder().glob("*/build-*"):
        with contextlib.suppress(OSError):
            is_old = time.time() - attempt.stat().st_mtime > _ABANDONED_SECONDS
            if is_old and attempt != attempt.with_name("image").resolve():
                shutil.rmtree(attempt)


async def _python_for(recipe: Recipe, content: str) -> Path:
    """That of `FROM`. Many clusters cannot download one, and most servers run on any, so ours is the last resort."""
    if recipe.python in ("", _OUR_VERSION):
        return _OUR_PYTHON
    with contextlib.suppress(ProgramFailed):
        return await _installed_python(recipe.python)
    if not _is_built(_entry(content, _OUR_PYTHON)):  # or the download has failed before, perhaps slowly
        opening_log.info("%s: getting Python %s", recipe.base, recipe.python)
        try:
            await uv("python", "install", "--no-bin", recipe.python)
            return await _installed_python(recipe.python)
        except ProgramFailed as error:
            opening_log.info("uv cannot get Python %s: %s", recipe.python, error)
    opening_log.warning(
        "%s: this host has no Python %s and uv cannot download it, so the server runs on Python %s. "
        "To match the Dockerfile, put a python%s on PATH.",
        *(recipe.base, recipe.python, _OUR_VERSION, recipe.python),
    )
    return _OUR_PYTHON


async def _installed_python(version: str) -> Path:
    return Path(await uv("python", "find", "--no-project", "--system", f"cpython@{version}")).resolve()


def _entry(content: str, python: Path) -> Path:
    """Hosts that share a cache share an image only if the same packages suit them."""
    return cache.images_folder() / cache.key_of(_FORMAT, content, str(python), platform.machine(), platform.libc_ver())


def _is_built(entry: Path) -> bool:
    return (entry / "image").exists()
