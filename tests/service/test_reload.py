import asyncio
import signal

import pytest

from broker.client import Client
from broker.episodes import Kind
from tests.counting import SOURCE, reward_for, row
from tests.stack import Rollout, assert_masked, is_running, status, until, workers


def bundle(name, more=""):
    return f'[bundles.{name}]\nsource = "{SOURCE}"\n{more}\n'


@pytest.fixture
async def configured(stack):
    config = stack.folder / "broker.toml"
    config.write_text(bundle("main", "capacity = 4") + bundle("old"))
    return config, await stack.broker(f"--config={config}", source=None)


async def test_reloading_under_load_loses_no_rollout(stack, session, configured):
    config, broker = configured
    facade = await stack.facade(broker, "--bundle=main", "--job=train")
    played, reloading = [], True

    async def play(index):
        while reloading:
            played.append(await Rollout(session, facade, row(index)).count_to(2))
            assert played[-1]["reward"] == reward_for(index, 2)

    load = asyncio.gather(*map(play, range(24)))
    for capacity, count, weight, other in [(16, 2, 3, "new"), (2, 1, 1, "newer"), (8, 3, 2, "newest")]:
        main = bundle("main", f"capacity = {capacity}\nworkers = {count}")
        config.write_text(f"{main}{bundle(other)}[jobs.train]\nweight = {weight}\n")
        code, output = await stack.run("episode-broker", "reload", f"--broker={broker.address}")
        assert (code, f'bundle "{other}": added' in output, f"-> {capacity}" in output) == (0, True, True), output

        async def is_in_force(expected=(["main", other], capacity, weight, count + 1)):
            now = await status(broker)
            main, names = now["bundles"][0], [each["name"] for each in now["bundles"]]
            return (names, main["capacity"], main["jobs"][0]["weight"], len(now["workers"])) == expected

        await until(is_in_force)
        await until(lambda before=len(played): len(played) > before + 50 or load.done())  # noqa: B008
    reloading = False
    await load
    assert len(stack.events("start")) == len(played)
    async with Client(broker.address) as client, client.play("newest", "all", 1) as episode:
        assert (await episode.verify()).reward == 0.01


async def test_a_removed_bundle_finishes_its_episodes_and_then_goes(stack, session, configured):
    config, broker = configured
    facade = await stack.facade(broker, "--bundle=old")
    rollout = await Rollout(session, facade).seed()
    [pid] = [worker["pid"] for worker in await workers(broker) if worker["bundle"] == "old"]
    config.write_text(bundle("main"))
    broker.signal(signal.SIGHUP)
    await until(lambda: "reloaded" in broker.output)
    assert_masked(await Rollout(session, facade).count_to(1), Kind.SHUTDOWN, "removed")
    await rollout.call("increment")
    assert (await rollout.verify())["reward"] == 1
    await until(lambda: not is_running(pid))
    assert_masked(await Rollout(session, facade).count_to(1), Kind.BAD_ROW, 'no bundle "old". It has: main.')


async def test_a_bad_config_is_refused_and_the_old_one_stays(stack, configured):
    config, broker = configured
    for text, cause in [
        ("capacity = ", "not valid TOML"),
        (bundle("main", "capacity = 0"), "bundles.main.capacity is 0"),
        ("worker-timeout = 5\n" + bundle("main"), "worker-timeout cannot change without a restart"),
        ('[bundles.main]\nsource = "python:tests.counting:TASKS"', "is not a source"),
        (bundle("main") + '[bundles.new]\nsource = "python:tests.counting:TASKS"', "is not a source"),
    ]:
        config.write_text(text)
        code, output = await stack.run("episode-broker", "reload", f"--broker={broker.address}")
        assert (code, output.count("\n"), cause in output) == (1, 1, True), output
        bundles = (await status(broker))["bundles"]
        assert [(b["name"], b["capacity"], b["retiring"]) for b in bundles] == [("main", 4, False), ("old", 8, False)]
