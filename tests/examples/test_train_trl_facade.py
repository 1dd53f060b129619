"""What joins TRL to a facade, against the servers of `make train`. The model is scripted, and a token is a byte."""

import asyncio
import json
import os
import signal
from contextlib import ExitStack

import pytest

from broker.client import Client
from broker.episodes import Kind
from examples.train.game import GUESS, GUESSES, HIGHER, PROMPT, RIGHT
from examples.train.servers import SLOTS, Servers
from examples.train.trl_facade import Call, Turn, as_prompts, facade_reward, play_batch
from tests.stack import until

LOGPROB = -0.5
TURN = b"|"


def guess(number):
    return Call(GUESS.name, json.dumps({"number": number}))


class Script:
    """Takes the same actions in every rollout, each as one token. An action that is a function is called for one."""

    def __init__(self, *actions):
        self.actions = actions

    def encode_prompt(self, row):
        return list(row["responses_create_params"]["input"][-1]["content"].encode())

    def encode_output(self, output):
        return list(output.encode())

    async def next_turn(self, tokens, place):
        action = self.actions[bytes(tokens).count(TURN)]
        return Turn(list(TURN), [LOGPROB], await action(place) if callable(action) else action)


def play(servers, rows, *actions):
    return play_batch(servers.url, Script(*actions), as_prompts(rows), max_turns=GUESSES)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with ExitStack() as stack:
        yield Servers(tmp_path_factory.mktemp("servers"), stack, replay=True)


@pytest.fixture(scope="module")
def rows(servers):
    """In the order of their secrets."""
    return servers.export_rows()


def test_only_the_models_own_tokens_are_in_the_loss(servers, rows):
    batch = play(servers, [rows[5]], guess(3), guess(5), "Done.")
    assert bytes(batch["prompt_ids"][0]).decode() == PROMPT
    completion = bytes(batch["completion_ids"][0])
    assert completion.decode() == f"|{HIGHER}|{RIGHT}|"
    assert batch["env_mask"] == [[token in TURN for token in completion]]
    assert batch["logprobs"] == [[LOGPROB * (token in TURN) for token in completion]]
    assert (facade_reward(**batch), batch["failure"]) == ([1], [None])


def test_a_batch_larger_than_the_pool_gets_its_rewards_in_order(servers, rows):
    batch = play(servers, rows * SLOTS, guess(1), guess(1), guess(6))
    assert facade_reward(**batch) == [0, 1, 0, 0, 0, 0, 1, 0] * SLOTS


def test_a_masked_rollout_has_no_reward_and_no_token_in_the_loss(servers, rows):
    batch = play(servers, [rows[0], rows[0] | {"split": "other"}, rows[1]], guess(0), "Done.")
    assert facade_reward(**batch) == [1, None, 0]
    assert [sum(mask) for mask in batch["env_mask"]] == [2, 0, 2]
    assert list(map(len, batch["env_mask"])) == list(map(len, batch["completion_ids"]))
    assert batch["failure"][1].startswith(Kind.BAD_ROW)


@pytest.mark.parametrize("mistake", [Call("no/such tool?", "{}"), Call(GUESS.name, "{"), Call("verify", "{}")])
def test_a_models_mistake_is_scored_and_not_masked(servers, rows, mistake):
    assert facade_reward(**play(servers, [rows[2]], mistake, guess(2), "Done.")) == [1]


async def test_a_policy_that_raises_leaves_no_episode_open(servers, rows):
    at_their_second_turn = []

    async def fail(place):
        """Once the pool is full, and the other rollouts are queued."""
        at_their_second_turn.append(place)
        if len(at_their_second_turn) == SLOTS:
            raise MemoryError
        await asyncio.Event().wait()

    async def is_empty():
        usage = (await Client(servers.address).status())["bundles"][0]["usage"]
        return not (usage["queued"] or any(usage["slots"].values()))

    with pytest.RaisesGroup(MemoryError):
        await asyncio.to_thread(play, servers, rows * SLOTS, guess(0), fail)
    await until(is_empty, "the pool to empty")


def test_a_rollout_keeps_its_reward_when_its_worker_and_then_the_broker_are_killed(servers, rows):
    async def kill_worker(place):
        [worker] = await asyncio.to_thread(servers.busy_workers)
        os.kill(worker, signal.SIGKILL)
        return guess(1)

    async def kill_broker(place):
        await asyncio.to_thread(servers.kill_and_restart_broker)
        return guess(2)

    assert facade_reward(**play(servers, [rows[0]], guess(0), kill_worker, kill_broker)) == [1]
    assert servers.count_replayed() == 1
