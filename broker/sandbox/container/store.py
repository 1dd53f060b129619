"""buildah's store of layers, which is ours alone. It is on a local disk, and its files belong to subordinate ids.

STORE/layers        as buildah keeps them
STORE/images/KEY    an entry of the cache. Its file `image` is buildah's description.
STORE/tmp           buildah's temporary files, and what `RUN --mount=type=cache` keeps
STORE/loaded        the ids of the images that the user has loaded, which are never removed
STORE/building.use  locked by each build, since its layers belong to no image yet
"""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import IO, Any

from broker.episodes import MIB
from broker.sandbox import cache, host
from broker.sandbox.container.inside import ids
from broker.sandbox.container.inside.launch import as_images_root, calling
from broker.sandbox.helper import error_in
from broker.sandbox.options import SandboxOptions
from broker.sandbox.programs import ProgramFailed, run

_STEP = re.compile(r"(\[\d+/\d+\] )?STEP \d")


async def check_host(*programs: str) -> None:
    """Raises `BrokerError` unless it has these, and allows the namespaces that they run in."""
    host.require(*programs)
    try:
        await run(*as_images_root("true"))
    except ProgramFailed as failed:
        last = failed.lines[-1]
        raise host.refusal(error_in(json.loads(last)) if last.startswith("{") else OSError(str(failed))) from None


class Store:
    def __init__(self, options: SandboxOptions) -> None:
        owners = [ids.ranges_on_host(kind) for kind in ids.KINDS]  # the layers are of no use under other ids
        self.folder = (options.layer_dir or cache.cache_home() / "layers") / cache.key_of(owners)
        self.entries = self.folder / "images"
        self._size = options.cache_size * MIB
        self._layers = self.folder / "layers"
        self._temporary = self.folder / "tmp"

    async def buildah(self, *arguments: object, folder: Path | None = None, stdout: IO[bytes] | None = None) -> str:
        """As for `run`."""
        self._temporary.mkdir(parents=True, exist_ok=True)
        self.folder.chmod(0o700)  # a layer's set-user-id programs would run as us
        (self.folder / "netavark").touch(0o700)  # newer ones look for it, though a build in a chroot never runs it
        program = ["buildah", f"--root={self._layers}", f"--runroot={self.folder / 'run'}", "--storage-driver=overlay"]
        if not ids.has_several_users():
            program = [*calling("one_user"), *program]
        variables = {
            # As `buildah unshare` sets them.
            "_CONTAINERS_USERNS_CONFIGURED": "done",
            "_CONTAINERS_ROOTLESS_UID": str(os.geteuid()),
            "_CONTAINERS_ROOTLESS_GID": str(os.getegid()),
            "CONTAINERS_HELPER_BINARY_DIR": str(self.folder),
            "TMPDIR": str(self._temporary),
            "XDG_RUNTIME_DIR": os.environ.get("XDG_RUNTIME_DIR") or str(self.folder / "run"),
        }
        command = [*as_images_root(*program), *arguments]
        return await run(*command, folder=folder, variables=variables, progress=_STEP, stdout=stdout)

    async def in_use(self) -> cache.Lock:
        """For as long as it is held, nothing is removed."""
        lock = cache.Lock(self.folder / "building.use")
        await lock.share()
        return lock

    def keep_for_good(self, image_id: str) -> None:
        with (self.folder / "loaded").open("a") as loaded:
            print(image_id, file=loaded)

    def folders_of(self, image_id: str) -> list[Path]:
        """Of its layers, from the top down. There are none if it has been removed."""
        layers = self._list("layers")
        top = self._list("images").get(image_id, {}).get("layer")
        return [self._layers / "overlay" / layer / "diff" for layer in _chain(top, layers)]

    async def trim(self) -> None:
        """Past the cache's size, it keeps only what the images that were used last need. A later build may do it."""
        lock = cache.Lock(self.folder / "building.use")
        layers = self._list("layers")
        with lock:
            if _size_of(layers, set(layers)) > self._size and lock.take_alone():
                await self._trim(layers)

    async def _trim(self, layers: dict[str, Any]) -> None:
        for entry in cache.unused_entries(self.entries):
            if _size_of(layers, self._needed()) <= self._size:
                break
            shutil.rmtree(entry)
        needed = self._needed()
        unneeded = [each["id"] for each in reversed(self._list("images").values()) if each.get("layer") not in needed]
        await self.buildah("rm", "--all")  # what builds that were killed have left
        await run(*as_images_root("rm", "-rf", "--", str(self._temporary)))
        if unneeded:
            await self.buildah("rmi", "--force", *unneeded)

    def _needed(self) -> set[str]:
        kept = [_image_id_in(entry) for entry in cache.entries_in(self.entries)]
        with contextlib.suppress(FileNotFoundError):
            kept += (self.folder / "loaded").read_text().split()
        images = self._list("images")
        layers = self._list("layers")
        return {layer for image_id in kept for layer in _chain(images.get(image_id, {}).get("layer"), layers)}

    def _list(self, what: str) -> dict[str, Any]:
        """Its images or layers, by id and from the oldest."""
        path = self._layers / f"overlay-{what}/{what}.json"
        return {each["id"]: each for each in json.loads(path.read_text())} if path.exists() else {}


def _image_id_in(entry: Path) -> str:
    record = entry / "image"
    return json.loads(record.read_text())["FromImageID"] if record.exists() else ""


def _chain(top: str | None, layers: dict[str, Any]) -> list[str]:
    chain = []
    while top in layers:
        chain.append(top)
        top = layers[top].get("parent")
    return chain


def _size_of(layers: dict[str, Any], chosen: set[str]) -> int:
    return sum(layers[layer].get("diff-size", 0) for layer in chosen)
