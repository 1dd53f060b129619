"""The ledger: its tasks, its rules, and its rewards through a real broker."""

import asyncio
import runpy
from itertools import combinations

import pytest

from broker.client import Client
from examples.ledger_policy import next_action
from examples.policy import Step
from tests.sandbox.fork.caches import shared_cache
from tests.sandbox.fork.notebook import LEDGER
from tests.upstreams import ROOT

generate = runpy.run_path(str(LEDGER / "generate.py"))
Ledger = runpy.run_path(str(LEDGER / "envs/ledger/ledger/server.py"))["Ledger"]
SEEDS = range(generate["TASKS"])


def ledger_of(books):
    ledger = Ledger()
    ledger.load(**books)
    return ledger


def policy_reward(seed):
    """By the ledger's rules alone."""
    ledger = ledger_of(generate["books"](seed))
    history = []
    while not isinstance(action := next_action("", history), str):
        history.append(Step(*action, getattr(ledger, action.tool)(**action.arguments)))
    return sum(ledger.payments[payment] for payment in ledger.settled) / sum(ledger.payments.values())


def can_be_settled(payments, invoices):
    if not payments:
        return True
    groups = (group for size in (1, 2, 3) for group in combinations(invoices, size))
    return any(
        can_be_settled(payments[1:], {name: amount for name, amount in invoices.items() if name not in group})
        for group in groups
        if sum(invoices[name] for name in group) == payments[0]
    )


def test_the_committed_tasks_are_what_the_generator_writes():
    paths = [*LEDGER.glob("tasks/*"), *LEDGER.glob("evals/*")]
    assert {str(path.relative_to(LEDGER)): path.read_text() for path in paths} == generate["files"]()


def test_the_servers_packages_are_pinned_to_the_versions_that_the_project_tests():
    pinned = (LEDGER / "envs/ledger/requirements.txt").read_text().split()
    assert set(pinned) <= set((ROOT / "constraints.txt").read_text().split())


def test_every_task_can_be_settled_in_full():
    for books in map(generate["books"], SEEDS):
        assert can_be_settled(list(books["payments"].values()), books["invoices"])


def test_the_policys_rewards_are_graded():
    assert len({policy_reward(seed) for seed in SEEDS}) > len(SEEDS) / 2


@pytest.mark.parametrize(
    ("payment", "invoices", "told"),
    [
        ("absent", ["b"], "no payment"),
        ("one", ["b"], "settled already"),
        ("two", ["a", "b"], "'a' is not an open invoice"),
        ("two", ["b", "b"], "'b' is not an open invoice"),
        ("two", ["b"], "come to 5"),
    ],
)
def test_a_settlement_that_breaks_a_rule_changes_nothing(payment, invoices, told):
    ledger = ledger_of({"invoices": {"a": 5, "b": 5}, "payments": {"one": 5, "two": 10}})
    ledger.settle("one", ["a"])

    with pytest.raises(ValueError, match=told):
        ledger.settle(payment, invoices)

    assert ledger.settled == {"one": ["a"]}
    ledger.reopen("one")
    ledger.settle("two", ["a", "b"])
    assert ledger.settled == {"two": ["a", "b"]}


@pytest.mark.parametrize("lane", [[], ["--episode-api"]], ids=["fast lane", "episode API"])
async def test_the_policy_earns_through_a_broker_what_the_rules_give(stack, tmp_path_factory, lane):
    stack.environment |= shared_cache(tmp_path_factory)
    broker = await stack.broker("--sandbox=fork", "--workers=1", "--capacity=32", *lane, source=LEDGER)

    async def play(seed):
        async with client.play(split="all", index=seed) as episode:
            history = []
            while not isinstance(action := next_action("", history), str):
                history.append(Step(*action, (await episode.call(*action)).text))
            verdict = await episode.verify(action)
        assert verdict.failure is None
        return verdict.reward

    async with Client(broker.address) as client:
        assert await asyncio.gather(*map(play, SEEDS)) == pytest.approx([policy_reward(seed) for seed in SEEDS])
