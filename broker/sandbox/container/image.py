"""Images, built by buildah once for each content. We read none of a Dockerfile, only what buildah says it has made."""

import asyncio
import contextlib
import json
import os
import platform
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from broker.console import hash_seed
from broker.console.logs import opening_log
from broker.episodes import BrokerError
from broker.sandbox import cache
from broker.sandbox.container.inside.ids import has_several_users
from broker.sandbox.container.inside.one_user import APT_CONFIG
from broker.sandbox.container.store import Store, check_host
from broker.sandbox.options import SandboxOptions
from broker.sandbox.programs import ProgramFailed, end_of

_BASE_VARIABLES = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", **hash_seed.VARIABLES}
ONE_USER = "this user has no subordinate ids in /etc/subuid and /etc/subgid, or the package uidmap is missing"


@dataclass(frozen=True)
class Image:
    id: str
    layers: tuple[Path, ...]
    """From the top down."""
    entrypoint: tuple[str, ...]
    command: tuple[str, ...]
    """Its ENTRYPOINT and CMD."""
    user: str
    workdir: str
    variables: Mapping[str, str]
    key: str
    lock: cache.Lock = field(compare=False)
    """Keeps it in the cache."""
    is_copy: bool = False
    """Its top layer is what a sandbox has written."""


async def build_image(
    context: Path,
    options: SandboxOptions,
    dockerfile: str = "Dockerfile",
    *,
    name: str = "",
    builders: asyncio.Semaphore | None = None,
) -> Image:
    """`context` holds the Dockerfile and all that it may copy. Errors call it `name`.

    Only an image that has yet to be built waits for one of the `builders`.
    """
    name = name or str(context / dockerfile)
    store = Store(options)
    key = cache.key_of(await asyncio.to_thread(cache.digest_of, context, dockerfile), platform.machine())
    entry = store.entries / key
    try:
        lock = await cache.use(entry)
        if not _read(store, entry, lock):
            await check_host("buildah")
            async with builders or contextlib.nullcontext(), cache.building(entry, name, options):
                if not _read(store, entry, lock):
                    await _build(store, entry, context, dockerfile, name)
                    await store.trim()
        image = _read(store, entry, lock)
    except (OSError, ProgramFailed) as error:
        raise _unfit(store, error) from None
    if not image:
        raise BrokerError(f"{name}: its image has no files. Give it a base, or COPY some.")
    return image


async def ready_image(name: str, options: SandboxOptions, builders: asyncio.Semaphore | None = None) -> Image:
    """One that has been loaded, or else a registry's."""
    if len(name.split()) != 1 or "$" in name:
        raise BrokerError(f'"{name}" is not the name of an image. Write it as NAME:TAG.')
    with tempfile.TemporaryDirectory() as context:
        Path(context, "Dockerfile").write_text(f"FROM {name}\n")
        return await build_image(Path(context), options, name=name, builders=builders)


async def load_archive(archive: Path, options: SandboxOptions) -> None:
    """Takes in what `docker save` has written of one image, under the names that it had."""
    await check_host("buildah")
    store = Store(options)
    try:
        with await store.in_use():
            store.keep_for_good(await _pull(store, archive))
    except (OSError, ProgramFailed) as error:
        raise BrokerError(f"{archive} cannot be loaded: {error}. Write it with `docker save NAME:TAG`.") from None


async def save_for_other_hosts(image: Image, options: SandboxOptions) -> None:
    """Into the folder that hosts may share, where one that lacks the image looks before it builds."""
    store = Store(options)
    entry = cache.images_folder() / image.key
    try:
        with await cache.use(entry):
            if not (entry / "image").exists():
                with tempfile.TemporaryDirectory(dir=entry) as folder:
                    os.chmod(folder, 0o755)
                    await store.buildah("push", "--quiet", image.id, "docker-archive:image", folder=Path(folder))
                    Path(folder, "image").replace(entry / "image")
            await asyncio.to_thread(cache.trim_images, options)
    except (OSError, ProgramFailed) as error:
        raise BrokerError(
            f"an image cannot be saved in {entry}: {error}. Set XDG_CACHE_HOME to a folder with room."
        ) from None


async def _build(store: Store, entry: Path, context: Path, dockerfile: str, name: str) -> None:
    saved = cache.images_folder() / entry.name / "image"
    with await store.in_use():
        if saved.exists():
            with await cache.use(saved.parent):
                image_id = await _pull(store, saved)
        else:
            image_id = await _run_steps(store, context, dockerfile, name)
        with (entry / "draft").open("wb") as draft:
            await store.buildah("inspect", "--type=image", image_id, stdout=draft)
        (entry / "draft").replace(entry / "image")
    opening_log.info("%s: its image is built", name)


async def _pull(store: Store, archive: Path) -> str:
    """Through a link, since buildah reads a colon in a path as the start of a name."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "image").symlink_to(archive.absolute())
        return await store.buildah("pull", "--quiet", "docker-archive:image", folder=Path(folder))


async def _run_steps(store: Store, context: Path, dockerfile: str, name: str) -> str:
    # A chroot needs no cgroup, and Docker's format keeps a Dockerfile's SHELL.
    flags = ["--isolation=chroot", "--format=docker", "--layers", "--force-rm", "--pull=missing"]
    if not has_several_users():
        config = store.folder / "apt.conf"
        config.write_text(APT_CONFIG)
        flags.append(f"--volume={config}:/etc/apt/apt.conf.d/99-one-user:ro")
    try:
        return await store.buildah("build", *flags, f"--file=./{dockerfile}", ".", folder=context)
    except ProgramFailed as failed:
        if not failed.step and "overlay" in str(failed):
            raise
        log = failed.lines[failed.lines.index(failed.step) + 1 :] if failed.step in failed.lines else failed.lines
        said = end_of([line.rpartition('": ')[2] if "building at STEP" in line else line for line in log])
        step = f" at {failed.step[:200]}" if failed.step else ""
        fix = "Correct that" if has_several_users() else f"A step may need other users, and {ONE_USER}"
        raise BrokerError(f"{name}: its build failed{step}: {said}. {fix}.") from None


def _read(store: Store, entry: Path, lock: cache.Lock) -> Image | None:
    if not (entry / "image").exists():
        return None
    record = json.loads((entry / "image").read_text())
    config = record["OCIv1"]["config"]
    entrypoint = tuple(config.get("Entrypoint", ()))
    image = Image(
        id=record["FromImageID"],
        layers=tuple(store.folders_of(record["FromImageID"])),
        entrypoint=entrypoint,
        command=(*entrypoint, *config.get("Cmd", ())),
        user=config.get("User", ""),
        workdir=config.get("WorkingDir") or "/",
        variables=_BASE_VARIABLES | dict(each.partition("=")[::2] for each in config.get("Env", ())),
        key=entry.name,
        lock=lock,
    )
    return image if image.layers else None


def _unfit(store: Store, error: Exception) -> BrokerError:
    return BrokerError(
        f"images cannot be kept in {store.folder}: {error}. Give a --layer-dir on a local disk with room."
    )
