"""Which bundle a facade plays, and when it and an export take the broker to be ready."""

import asyncio
import signal

import psutil
import pytest

from broker.client import Client
from broker.episodes import BrokerError
from examples.ports import free_port
from gym_facade import readiness
from gym_facade.readiness import BundleChoice, Readiness, why_unplayable
from tests.counting import SOURCE, TASKS, reward_for, row
from tests.gym_facade.scripted import ScriptedBroker, status_of
from tests.stack import Rollout, gym_session, until


async def probe(session, facade):
    async with session.get(f"{facade.url}/ready") as reply:
        return reply.status, (await reply.json())["status"]


async def until_probe_gives(session, facade, *answer):
    async def gives_it():
        return await probe(session, facade) == answer

    await until(gives_it, f"/ready to give {answer}")


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (status_of("a"), ""),
        (status_of("a", draining=True), "the broker is shutting down"),
        (status_of("a", retiring=True), 'bundle "a" has been removed'),
        (status_of("a", health="silent"), 'bundle "a" has no worker that is ready'),
        (status_of("a", health="joining", failing="no image."), 'bundle "a" has no worker that is ready: no image.'),
        (status_of("a") | {"workers": status_of("b")["workers"]}, 'bundle "a" has no worker that is ready'),
    ],
)
def test_a_bundle_can_be_played_only_on_a_ready_worker_of_its_own(status, cause):
    assert why_unplayable(status, "a") == cause


async def test_a_crowd_of_probes_costs_the_broker_one_status(monkeypatch):
    monkeypatch.setattr(readiness, "_FRESH_FOR", 3600)
    broker = ScriptedBroker()
    ready = Readiness(broker, BundleChoice("gone"))
    obstacles = await asyncio.gather(*(ready.obstacle() for _ in range(100)))
    assert (set(obstacles), broker.statuses_given) == ({'the broker has no bundle "gone". It has: main.'}, 1)


def test_the_first_process_to_choose_does_so_for_all(tmp_path):
    first, second = (BundleChoice("", tmp_path / "choice") for _ in range(2))
    with pytest.raises(BrokerError, match="name one with --bundle"):
        second.choose(["a", "b"])
    assert (first.choose(["a"]), second.choose(["b"]), first.choose(["a", "b"])) == ("a", "a", "a")


@pytest.mark.parametrize("broker_is_first", [True, False])
async def test_a_facade_keeps_its_bundle_when_a_reload_adds_another(stack, session, broker_is_first):
    config = stack.folder / "broker.toml"
    config.write_text(f'[bundles.main]\nsource = "{SOURCE}"\n')
    address = f"127.0.0.1:{free_port()}"
    serve = ["episode-broker", "serve", f"--config={config}", f"--listen={address}"]
    if broker_is_first:
        broker = await stack.start(*serve).listening()
        facade = await stack.facade(address)
    else:
        facade = await stack.facade(address, "--workers=2")
        broker = await stack.start(*serve).listening()
        await until_probe_gives(session, facade, 200, "ok")

    async def assert_it_plays():
        async with gym_session() as new_connections:
            rollouts = (Rollout(new_connections, facade, row(index)).count_to(1) for index in range(16))
            verdicts = await asyncio.gather(*rollouts)
        assert [verdict["reward"] for verdict in verdicts] == [reward_for(index, 1) for index in range(16)]

    config.write_text(f'[bundles.added]\nsource = "{SOURCE}"\nworkers = 0\n' + config.read_text())
    await Client(address).reload()
    await assert_it_plays()

    for child in psutil.Process(facade.pid).children():
        if "--multiprocessing-fork" in child.cmdline():
            child.kill()  # the process that takes its place never sees a broker with one bundle
    await broker.restart()
    await assert_it_plays()


async def test_until_a_worker_joins_the_facade_is_not_ready_and_an_export_waits(stack, session):
    broker = await stack.broker("--workers=0", source=f"main={SOURCE}")
    facade = await stack.facade(broker)
    export = stack.start("gym-facade", "export", "main", stack.folder / "root", f"--broker={broker.address}")
    no_worker = 'bundle "main" has no worker that is ready'
    await until_probe_gives(session, facade, 503, no_worker)
    await until(lambda: export.output)
    assert export.output == f"Waiting, since {no_worker}.\n"

    stack.worker(broker)
    await until_probe_gives(session, facade, 200, "ok")
    assert await export.ended() == 0, export.output
    assert f"{TASKS} in all" in export.output

    rollout = await Rollout(session, facade).seed()  # which keeps a draining broker up
    await rollout.call("increment")
    broker.signal(signal.SIGTERM)
    await until_probe_gives(session, facade, 503, "the broker is shutting down")
