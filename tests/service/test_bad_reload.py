"""Whatever goes wrong in reading a config or importing what it names, the reload is refused whole."""

import asyncio
import os
import signal

import pytest

from broker.client import Client
from broker.episodes import BrokerError
from tests.counting import SOURCE
from tests.stack import ROOT, Rollout, status, until, workers

MISSING = None
PACKAGES = {
    "exits": "import sys\nsys.exit('set MY_API_KEY first')",
    "interrupts": "raise KeyboardInterrupt('no more')",
    "raises": "class Odd(BaseException): ...\nraise Odd('not an Exception')",
    "vanishes": "import os\nos._exit(3)",
    "hangs": "import threading\nthreading.Event().wait()",
}


def main(capacity):
    return f'[bundles.main]\nsource = "{SOURCE}"\ncapacity = {capacity}\n'


def with_source(source):
    """It also changes the good bundle, which shows if half of it is taken."""
    return f'{main(99)}[bundles.new]\nsource = "{source}"\n'


UNREADABLE = [
    (MISSING, "No such file"),
    ("capacity = ", "not valid TOML"),
    (f"capacity = {'9' * 5000}", "not valid TOML"),
    (with_source("~no-such-user/x"), "a user who does not exist"),
    (f'token-file = "~no-such-user/x"\n{main(99)}', "a user who does not exist"),
    (with_source("./a\\u0000b"), "NUL"),
    (with_source("python:.relative:Source"), "no Python module"),
    (with_source("python:exits.absent:Source"), "no Python module"),
]
UNIMPORTABLE = [
    (with_source("python:exits.inner:Source"), "set MY_API_KEY first"),
    (with_source("python:interrupts.inner:Source"), "KeyboardInterrupt: no more"),
    (with_source("python:raises.inner:Source"), "Odd: not an Exception"),
    (with_source("python:vanishes.inner:Source"), "exited with status 3"),
]


class Configured:
    async def start(self, stack):
        packages = stack.folder / "packages"
        for name, code in PACKAGES.items():
            (packages / name).mkdir(parents=True)
            (packages / name / "__init__.py").write_text(code)
            (packages / name / "inner.py").touch()
        self.config = stack.folder / "broker.toml"
        self.write(main(4))
        path = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(packages)])}
        self.broker = await stack.broker(f"--config={self.config}", source=None, env=path)
        return self

    def write(self, text):
        self.config.unlink(missing_ok=True)
        if text is not MISSING:
            self.config.write_text(text)

    async def by_rpc(self):
        try:
            await Client(self.broker.address).reload()
        except BrokerError as error:
            return str(error)
        return "reloaded"

    async def by_signal(self):
        def outcomes():
            assert self.broker.popen.poll() is None, self.broker.output
            return [line for line in self.broker.output.splitlines() if "old config" in line or "reloaded the" in line]

        before = len(outcomes())
        self.broker.signal(signal.SIGHUP)
        [outcome] = await until(lambda: outcomes()[before:], "the outcome of the reload")
        return outcome

    async def capacities(self):
        return {bundle["name"]: bundle["capacity"] for bundle in (await status(self.broker))["bundles"]}


@pytest.fixture
async def configured(stack):
    return await Configured().start(stack)


@pytest.mark.parametrize("reload", [Configured.by_rpc, Configured.by_signal])
async def test_a_reload_that_fails_changes_nothing_and_the_next_one_works(stack, session, configured, reload):
    rollout = await Rollout(session, await stack.facade(configured.broker, "--bundle=main")).seed()
    for text, cause in UNREADABLE + UNIMPORTABLE:
        configured.write(text)
        assert cause in await reload(configured)
        assert await configured.capacities() == {"main": 4}
    configured.write(main(3))
    assert "reloaded" in await reload(configured)
    assert await configured.capacities() == {"main": 3}
    await rollout.call("increment")
    assert (await rollout.verify())["reward"] == 1


async def test_a_reload_that_hangs_in_an_import_gives_way_to_the_next(configured):
    configured.write(with_source("python:hangs.inner:Source"))
    hanging = asyncio.create_task(configured.by_rpc())

    async def has_new_worker():
        return any(worker["bundle"] == "new" for worker in await workers(configured.broker))

    await until(has_new_worker)
    configured.write(main(3))
    assert await configured.by_rpc() == "reloaded"
    assert "had not started when a newer config was reloaded" in await hanging
    assert await configured.capacities() == {"main": 3}
