"""The OpenEnv source against environments built with OpenEnv's `create_app`."""

import asyncio

import aiohttp
import orjson
import pytest

from broker.episodes import MAX_ARGUMENT_BYTES, Answer, BrokerError, EpisodeFailed, Kind, Output, Task
from broker.sources import BadArguments, SourceFull
from broker.sources.compliance import CHECKS, run_check
from broker.sources.forwarding.calls import ENDED
from broker.sources.openenv.source import OpenEnvSource
from examples.ports import free_port
from tests.stack import until


@pytest.fixture
def server(openenv_server):
    return openenv_server


sources = []


@pytest.fixture(autouse=True)
async def close_sources():
    yield
    while sources:
        await sources.pop().close()


async def opened(server, path, reward=""):
    source = OpenEnvSource(f"{server.url}/{path}", reward)
    sources.append(source)
    await source.open()
    return source


def row(**options):
    return Task("", 0, row=orjson.dumps({"reset": options}))


def add(episode, amount):
    return episode.call("add", orjson.dumps({"amount": amount}))


async def open_sessions(server):
    async with aiohttp.request("GET", f"{server.url}/open_sessions") as reply:
        return await reply.json()


@pytest.mark.parametrize(("reward", "expected"), [("", 1.25), ("sum", 1.25), ("last", 1)])
async def test_a_row_resets_the_environment_and_its_step_rewards_make_the_reward(server, reward, expected):
    episode = await (await opened(server, "counter", reward)).start(row(target=5))
    assert [(tool.name, tool.description) for tool in episode.tools] == [("add", "Adds to the count.")]
    outputs = [await add(episode, amount) for amount in (2, 3, 1)]
    assert outputs == [Output("count is 2"), Output("count is 5", done=True), ENDED]
    assert (await episode.score(Answer())).reward == expected
    await episode.close()


async def test_tasks_with_prompts_make_a_catalog(server):
    source = OpenEnvSource(f"{server.url}/listed")
    catalog = await source.open()
    assert catalog.tasks[1] == Task("train", 1, "to-4", "Count to 4.")
    episode = await source.start(catalog.tasks[1])
    assert (await add(episode, 4)).done
    await episode.close()
    await source.close()


@pytest.mark.parametrize("reset", [None, {"target": None, "broken": None}])
async def test_a_null_that_filled_a_gap_in_the_rows_leaves_the_resets_default(server, reset):
    source = await opened(server, "counter")
    outputs = []
    for task in (row(), Task("", 0, row=orjson.dumps({"reset": reset}))):
        episode = await source.start(task)
        outputs.append([await add(episode, 1) for _ in range(10)])
        await episode.close()
    assert outputs[1] == outputs[0]
    assert outputs[1][-1].done


async def test_an_integer_past_64_bits_reaches_the_environment_whole(server):
    episode = await (await opened(server, "counter")).start(row())
    assert (await episode.call("add", b'{"amount": %d}' % (2**100 + 1))).text == f"count is {2**100 + 1}"
    await episode.close()


async def test_the_policys_mistakes_are_answered_and_score_what_the_environment_said(server):
    episode = await (await opened(server, "counter")).start(row())
    assert "only goes up" in (await add(episode, -1)).text
    assert (await add(episode, "many")).is_error
    assert (await episode.call("subtract", b"{}")).is_error
    for unsendable in (b'{"a":' * 300 + b"1" + b"}" * 300, b'{"a":"%s"}' % (b"x" * (MAX_ARGUMENT_BYTES - 10))):
        with pytest.raises(BadArguments):
            await episode.call("add", unsendable)
    verdict = await episode.score(Answer())
    assert (verdict.reward, verdict.failure) == (0, None)
    await episode.close()


@pytest.mark.parametrize(
    ("amount", "kind", "cause"),
    [(666, Kind.ENVIRONMENT_ERROR, "caught fire"), (999, Kind.CALL_TIMEOUT, "a limit of the OpenEnv server")],
)
async def test_a_step_that_raises_or_times_out_is_not_the_policys_fault(server, amount, kind, cause):
    episode = await (await opened(server, "counter")).start(row())
    with pytest.raises(EpisodeFailed, match=cause) as raised:
        await add(episode, amount)
    assert raised.value.failure.kind == kind
    await episode.close()


async def test_a_failed_reset_is_a_failed_deploy_and_frees_its_session(server):
    source = await opened(server, "single")
    with pytest.raises(EpisodeFailed, match="jammed") as raised:
        await source.start(row(broken=True))
    assert raised.value.failure.kind == Kind.DEPLOY_FAILED
    await (await source.start(row())).close()


async def test_a_reward_is_never_invented(server):
    episode = await (await opened(server, "unrewarded")).start(row())
    await add(episode, 1)
    assert "gave no reward" in (await episode.score(Answer())).failure.reason
    await episode.close()


@pytest.mark.parametrize("reward", ["sum", "last"])
@pytest.mark.parametrize("last_reward", ["nan", "inf", "-inf"])
async def test_a_last_reward_that_is_no_number_masks_the_episode(server, reward, last_reward):
    episode = await (await opened(server, "judged", reward)).start(row(last_reward=last_reward))
    await add(episode, 1)
    assert (await add(episode, 1)).done
    assert (await episode.score(Answer())).failure.kind == Kind.SCORING_FAILED
    await episode.close()


@pytest.mark.parametrize("done", [False, True])
async def test_an_error_in_the_resets_observation_is_the_reason(server, done):
    with pytest.raises(EpisodeFailed, match="JUDGE_KEY is not set") as raised:
        await (await opened(server, "judged")).start(row(error="JUDGE_KEY is not set", done=done))
    assert raised.value.failure.kind == Kind.DEPLOY_FAILED


async def test_an_episode_that_the_server_closed_as_idle_is_lost(server):
    episode = await (await opened(server, "expiring")).start(row())

    async def reaped():
        return await open_sessions(server) == 0

    await until(reaped, "the server to close the session")
    with pytest.raises(EpisodeFailed, match="session_timeout") as raised:
        await episode.call("refuse", b'{"text": "no"}')
    assert raised.value.failure.kind == Kind.LOST
    await episode.close()


async def test_a_model_cannot_have_itself_masked_with_the_words_of_a_closed_environment(server):
    words = "MCP client is not available; environment is closed"
    episode = await (await opened(server, "echoing")).start(row())
    assert await episode.call("refuse", orjson.dumps({"text": words})) == Output(words, is_error=True)
    assert (await episode.score(Answer())).failure is None
    await episode.close()


@pytest.mark.parametrize(
    ("path", "reward", "cause"),
    [
        ("toolless", "", "neither MCP tools nor actions"),
        ("counter", "value", "It can be: sum, last"),
        ("nothing", "", "no OpenEnv server"),
    ],
)
async def test_what_cannot_be_played_is_refused_by_cause(server, path, reward, cause):
    with pytest.raises(BrokerError, match=cause):
        await opened(server, path, reward)


async def test_an_absent_server_is_refused_when_opened_and_lost_when_started():
    source = OpenEnvSource(f"http://127.0.0.1:{free_port()}")
    with pytest.raises(BrokerError, match="nothing listens"):
        await source.open()
    with pytest.raises(EpisodeFailed) as raised:
        await source.start(row())
    assert raised.value.failure.kind == Kind.LOST


async def test_a_full_server_opens_and_makes_every_start_wait(server):
    held = await (await opened(server, "single")).start(row())
    source = await opened(server, "single")
    tasks = [row(padding="x" * size) for size in (0, 1_000_000) * 40]
    outcomes = await asyncio.gather(*map(source.start, tasks), return_exceptions=True)
    await held.close()
    assert {type(outcome) for outcome in outcomes} == {SourceFull}


async def test_close_returns_only_once_the_server_has_torn_the_session_down(server):
    episode = await (await opened(server, "single")).start(row())
    assert await open_sessions(server) == 1
    await episode.close()
    assert await open_sessions(server) == 0


async def test_the_reply_to_a_cancelled_call_is_never_taken_for_anothers(server):
    episode = await (await opened(server, "counter")).start(row())
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await add(episode, 1)
    with pytest.raises(EpisodeFailed) as raised:
        await add(episode, 2)
    assert raised.value.failure.kind == Kind.UNCERTAIN_CALL
    await episode.close()


async def test_a_proxy_in_the_environment_is_ignored(server, monkeypatch):
    for name in ("http_proxy", "https_proxy", "ws_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    await (await (await opened(server, "counter")).start(row())).close()


@pytest.mark.parametrize("check", CHECKS)
async def test_the_source_is_compliant(server, check):
    await run_check(check, OpenEnvSource(f"{server.url}/counter"))


async def test_an_episode_is_lost_with_its_server_and_does_not_reconnect(server):
    source = await opened(server, "counter")
    episode = await source.start(row())
    server.kill()
    server.start()
    await asyncio.to_thread(lambda: server.url)
    with pytest.raises(EpisodeFailed) as raised:
        await add(episode, 1)
    assert raised.value.failure.kind == Kind.LOST
    await episode.close()
    await (await source.start(row())).close()
