"""Today's broker in the place of the last release's, with that one's state folder, config, workers and facade."""

import json
import os
import signal

import pytest

from broker.episodes import MIB
from examples.ports import free_port
from tests.counting import SOURCE, reward_for, row
from tests.releases import RELEASES, Release
from tests.stack import Rollout, is_running, until, until_usage, workers

CONFIG = """
listen = "{address}"
total-capacity = 8
hand-over = true

[bundles.count]
source = "{source}"
capacity = 2
workers = 1
replay = true

[jobs.train]
weight = 3
"""
LARGE = 15 * MIB


@pytest.fixture
def release(stack):
    return Release(RELEASES[-1], stack.folder / "released")


@pytest.mark.parametrize("worker_survives", [True, False])
async def test_its_episodes_play_on_with_large_frames_and_its_journal_reads_the_same(
    stack, session, release, worker_survives
):
    config = stack.folder / "broker.toml"
    config.write_text(CONFIG.format(address=f"127.0.0.1:{free_port()}", source=SOURCE))
    serve = ["episode-broker", "serve", f"--config={config}"]
    old = await release.start(stack, *serve).listening()
    where = f"--broker={old.address}"
    facade = await release.start(stack, "gym-facade", "serve", where, "--port=0", "--job=train").listening()
    [worker] = await workers(old)

    scored, masked, playing, idle, queued = (Rollout(session, facade, row(n)) for n in range(5))
    await masked.seed()
    await masked.call("act", {"do": "raise"})
    verdicts = [await scored.count_to(2), await masked.verify()]
    for rollout in (playing, idle, queued):
        await rollout.seed()
    await playing.call("increment")

    async def journal(start):
        """The list of episodes, then the timelines of those that have ended. An open episode's age is left out."""
        found = []
        for asked in ([], *([verdict["broker_episode"]] for verdict in verdicts)):
            command = start("episode-broker", "episodes", "--json", where, *asked)
            assert await command.ended() == 0, command.output
            found.append([json.loads(line) for line in command.output.splitlines()])
        for listed in found[0][2:]:
            del listed["seconds"]
        return found

    before = await journal(lambda *command: release.start(stack, *command))
    assert (len(before[0]), [line["output"] for line in before[1] if "output" in line]) == (5, ["1", "2"])
    old.signal(signal.SIGTERM)
    assert await old.ended() == 0
    if not worker_survives:
        os.kill(worker["pid"], signal.SIGKILL)
    broker = await stack.start(*serve).listening()

    assert await journal(stack.start) == before
    assert [await scored.verify(), await masked.verify()] == verdicts
    assert await playing.call("increment", {"padding": "x" * LARGE}) == "2"
    assert len(await playing.call("act", {"do": "echo", "text": "x", "times": LARGE})) == LARGE
    ended = [await playing.verify(playing.transcript("x" * LARGE)), await idle.verify(), await queued.verify()]
    assert [verdict["reward"] for verdict in ended] == [reward_for(2, 2), reward_for(3, 0), reward_for(4, 0)]
    assert len(stack.events("increment")) == 4 + (not worker_survives)
    await until(lambda: not is_running(worker["pid"]), "the old worker to end")
    await until_usage(broker, held_slots=0)
