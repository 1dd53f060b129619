"""Starts a worker's sandboxes, through a helper process that is started again if it dies."""

import asyncio
import contextlib
import functools
import itertools
import json
import shutil
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from pathlib import Path

from broker.console.logs import opening_log
from broker.episodes import BrokerError
from broker.sandbox.container.image import ONE_USER, Image
from broker.sandbox.container.inside import USAGE
from broker.sandbox.container.inside.ids import has_several_users
from broker.sandbox.container.inside.launch import as_images_root, calling
from broker.sandbox.container.layers import layers_in, remove_layers
from broker.sandbox.container.sandbox import Sandbox, SandboxLost
from broker.sandbox.container.store import check_host
from broker.sandbox.helper import Helper, Job
from broker.sandbox.options import Limits, SandboxOptions
from broker.sandbox.programs import inherited_variables
from broker.sandbox.uplink import barred_addresses


class Engine:
    def __init__(self, options: SandboxOptions, folder: Path, barred: list[str] | None) -> None:
        self._options = options
        self._folder = folder
        self._barred = barred
        self._init = shutil.which("catatonit") or ""
        self._has_several_users = has_several_users()
        self._helper = Helper()
        self._replacing = asyncio.Lock()
        self._is_closed = False
        self._numbers = itertools.count()
        self._sandboxes: dict[str, Sandbox] = {}

    async def start(
        self, image: Image, limits: Limits | None = None, *, network: bool | Sandbox = True, empty: Sequence[str] = ()
    ) -> Sandbox:
        """One in which nothing runs yet. Raises `SandboxLost`, and leaves nothing if it fails or is cancelled.

        `network` is whether it may call out if the options allow that, or else the sandbox whose network it shares.
        The folders in `empty` are, whatever the image has there, and any user may write in them.
        """
        name = str(next(self._numbers))
        helper = await self._running()
        sandbox = Sandbox(helper, self._folder / name, image, limits or self._options, self._has_several_users)
        self._sandboxes[name] = sandbox
        way_out = network if isinstance(network, Sandbox) else self._barred if network else None
        try:
            await sandbox.begin(self._init, way_out, empty, functools.partial(self._forget, name))
        except BaseException as error:
            await sandbox.close()
            if isinstance(error, OSError):
                raise SandboxLost(f"a sandbox could not be started: {error}{_fix_for(error)}") from None
            raise
        return sandbox

    @contextlib.asynccontextmanager
    async def image_of(self, sandbox: Sandbox, without: Sequence[str] = ()) -> AsyncIterator[Image]:
        """Its files as they are now. What it has done to the folders `without`, at the top, is left out.

        Whatever it adds, replaces or removes later is not seen. A write into a file that it has changed already is.
        """
        name = str(next(self._numbers))
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.push_async_callback(lambda: asyncio.shield(self._remove(name)))
            await sandbox.copy_changes(name, without)
            yield replace(sandbox.image, layers=(self._folder / name, *sandbox.image.layers), is_copy=True)

    def usage(self) -> dict[str, int]:
        """What its sandboxes used a moment ago, as the watcher names it."""
        try:
            return dict(json.loads((self._folder / USAGE).read_text()))
        except OSError:
            return {}

    async def _running(self) -> Helper:
        async with self._replacing:
            if self._is_closed:
                raise SandboxLost("its engine is closed")
            if not self._helper.takes_requests:
                await self._helper.close()
                self._helper = Helper()
                command = as_images_root(*calling("engine"))
                try:
                    if failure := await self._helper.start(command, "", self._folder, inherited_variables()):
                        raise SandboxLost(f"the engine ended as it started: {failure['ending']}")
                except BaseException:
                    await self._helper.close()
                    raise
            return self._helper

    async def _remove(self, name: str) -> None:
        """If this fails, the folder goes with the helper's next start, or with the engine."""
        with contextlib.suppress(SandboxLost, OSError), contextlib.closing(Job()) as job:
            await job.start(await self._running(), {"do": "remove", "name": name})
            await job.ended.wait()

    async def _forget(self, name: str) -> None:
        await self._remove(name)
        del self._sandboxes[name]

    async def _close(self) -> None:
        async with self._replacing:
            self._is_closed = True
        await asyncio.gather(*(sandbox.close() for sandbox in self._sandboxes.values()))
        await self._helper.close()
        await asyncio.to_thread(remove_layers, self._folder.parent)


@contextlib.asynccontextmanager
async def open_engine(options: SandboxOptions, scratch: Path, broker_host: str = "localhost") -> AsyncIterator[Engine]:
    """Raises `BrokerError` for what the host lacks. Leaving ends every sandbox."""
    await check_host("buildah", "bwrap", "catatonit")
    if not has_several_users():
        opening_log.warning("every user of a container will be its root, since %s.", ONE_USER)
    engine = Engine(options, layers_in(scratch), await barred_addresses(options, broker_host))
    try:
        layers_in(scratch).mkdir(mode=0o700, parents=True)
    except OSError as error:
        raise BrokerError(f"containers cannot write in {scratch}: {error.strerror}. Give a --state-dir.") from None
    try:
        yield engine
    finally:
        await engine._close()


def _fix_for(error: OSError) -> str:
    is_of_the_overlay = "] mount " in str(error)
    return ". Its layer needs Linux 5.11, and a --state-dir on a local disk" if is_of_the_overlay else ""
