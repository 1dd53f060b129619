"""What a trainer does to a whole batch, through real processes. `tests/core` has the variations."""

import asyncio

import pytest

from broker.client import Client
from broker.client.client import new_episode_id
from broker.episodes import Kind, Task
from tests.counting import SOURCE, reward_for, row
from tests.stack import Rollout, assert_masked, until, usage

BATCH = 16_384


@pytest.mark.parametrize(
    ("settings", "kind", "masked"),
    [
        ("capacity = 8\noutage-timeout = 1", Kind.DEPLOY_FAILED, BATCH),
        ("capacity = 8\nqueue-timeout = 3", Kind.QUEUE_TIMEOUT, BATCH - 8),
        (f"capacity = {BATCH}\nidle-timeout = 3", Kind.EXPIRED, BATCH),
    ],
    ids=["failing deploys", "queue timeout", "idle timeout"],
)
async def test_a_whole_batch_of_masks_leaves_the_broker_up_and_another_bundle_playing(
    stack, session, settings, kind, masked
):
    config = stack.folder / "broker.toml"
    config.write_text(f'[bundles.down]\nsource = "{SOURCE}"\n{settings}\n[bundles.other]\nsource = "{SOURCE}"\n')
    broker = await stack.broker(f"--config={config}", f"--max-queue={BATCH}", source=None)
    neighbour = await Rollout(session, await stack.facade(broker, "--bundle=other"), row(7)).seed()
    await neighbour.call("increment")

    async def all_are_masked():
        return [(each["kind"], each["count"]) for each in (await usage(broker))["masked"]] == [(kind, masked)]

    async with Client(broker.address) as client:
        stack.switch("hold-deploy")
        batch = [client.episode(new_episode_id()) for _ in range(BATCH)]
        await asyncio.gather(*(each.seed("down", "job", Task("all", n % 32)) for n, each in enumerate(batch)))
        if kind == Kind.DEPLOY_FAILED:
            stack.switch("fail-deploy")
        stack.switch("hold-deploy", on=False)
        await until(all_are_masked)
        assert (await batch[-1].verify()).failure.kind == kind

    await neighbour.call("increment")
    assert (await neighbour.verify())["reward"] == reward_for(7, 2)


async def test_with_every_slot_held_by_a_groups_first_attempt_its_retry_runs_at_once(stack, session):
    broker = await stack.broker("--capacity=16")
    facade = await stack.facade(broker)

    async def seed(group, attempt):
        stamp = {"_ng_group_id": group, "_ng_group_attempt": attempt}
        rows = [row(3, **stamp, _ng_rollout_index=sibling) for sibling in range(16)]
        return [await Rollout(session, facade, each).seed() for each in rows]

    async def finish(rollouts):
        await asyncio.gather(*(rollout.call("increment") for rollout in rollouts))
        return await asyncio.gather(*(rollout.verify() for rollout in rollouts))

    first = await seed("a", 0)
    await until(lambda: len(stack.events("start")) == 16)
    waiting = await seed("b", 0)
    retry = await seed("a", 1)

    for rollouts in (retry, waiting):  # had the second group been given the slots, the first would never finish
        assert [verdict["reward"] for verdict in await finish(rollouts)] == [reward_for(3, 1)] * 16
    for verdict in await finish(first):
        assert_masked(verdict, Kind.CLOSED, "later attempt")
    assert len(stack.events("start")) == 48


@pytest.mark.parametrize("calls_since", [1, 2])
async def test_a_restored_trainer_is_never_scored_on_the_later_state(served, session, calls_since):
    rollout = await Rollout(session, served.facade).seed()
    await rollout.call("increment")
    checkpoint = rollout.cookies, list(rollout.items)
    for _ in range(calls_since):
        await rollout.call("increment", {"tag": "forgotten"})

    rollout.cookies, rollout.items = checkpoint
    await rollout.call("increment", {"tag": "new"})
    assert_masked(await rollout.verify(), Kind.STALE_COOKIE, "restored")


async def test_parallel_calls_share_a_cookie_and_are_scored(served, session):
    async def play():
        rollout = await Rollout(session, served.facade).seed()
        for turn in range(3):
            await asyncio.gather(*(rollout.call("increment", {"tag": f"{turn}-{call}"}) for call in range(4)))
        return await rollout.verify()

    verdicts = await asyncio.gather(*(play() for _ in range(256)))
    assert {(verdict["reward"], verdict["failure_reason"]) for verdict in verdicts} == {(12, None)}
