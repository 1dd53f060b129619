import asyncio
import json
import resource

import orjson
import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from broker.episodes import MAX_ARGUMENT_BYTES, MAX_BODY_BYTES, MAX_OUTPUT_BYTES, MIB, Kind
from tests.counting import row
from tests.stack import Rollout, assert_masked, gym_session, response


@pytest.mark.parametrize(
    "verdict",
    [
        {"reward": "nan"},
        {"reward": "inf"},
        {"reward": "-inf"},
        {"reward": None},
        {"reward": [1]},
        {"reward": 1, "components": {"a": 0.5}},
        {"reward": 1, "components": {"a": None}},
    ],
)
async def test_a_reward_that_is_no_number_or_not_the_sum_of_its_parts_is_masked(served, session, verdict):
    rollout = await Rollout(session, served.facade).seed()
    await rollout.call("act", {"do": "verdict", "verdict": verdict})
    assert_masked(await rollout.verify(), Kind.SCORING_FAILED, "")


async def test_odd_values_in_a_verify_come_back_as_json_that_gym_accepts(served, session):
    rollout = await Rollout(session, served.facade, row(note="lone \udc00")).seed()
    odd = {"log_probs": [float("nan"), float("-inf"), -0.5], "ids": [10**400, 2**64 - 1, 7], "huge": "HUGE"}
    body = json.dumps(rollout.row | {"response": response("a\ud800b") | odd}).replace('"HUGE"', "1e999")
    verdict = (await rollout.post("verify", body.encode())).json
    assert (verdict["reward"], verdict["mask_sample"]) == (0, False)
    assert verdict["response"] == response("a?b") | {
        "log_probs": [None, None, -0.5],
        "ids": [None, 2**64 - 1, 7],
        "huge": None,
    }


async def test_odd_tool_output_is_text(served, session):
    rollout = await Rollout(session, served.facade).seed()
    assert await rollout.call("act", {"do": "surrogate"}) == "a?b"
    assert "image/png" in await rollout.call("act", {"do": "image"})
    await rollout.verify()


async def test_output_past_the_limit_masks_that_episode_and_not_its_neighbour(served, session):
    huge, neighbour = [await Rollout(session, served.facade).seed() for _ in range(2)]
    assert len(await huge.call("act", {"do": "echo", "text": "x", "times": 15 * MIB})) == 15 * MIB
    too_much = huge.call("act", {"do": "echo", "text": "x", "times": MAX_OUTPUT_BYTES + 1})
    assert (await asyncio.gather(too_much, neighbour.call("increment")))[1] == "1"
    assert_masked(await huge.verify(), Kind.TOO_LARGE, "16 MiB")
    assert (await neighbour.verify())["reward"] == 1
    assert "lost the broker" not in served.facade.output


async def raw(facade, *chunks):
    """Sends until the facade answers, and returns the answer's status."""
    reader, writer = await asyncio.open_connection(*facade.url.removeprefix("http://").split(":"))
    answer = asyncio.create_task(reader.readline())
    try:
        for chunk in chunks:
            if not answer.done():
                writer.write(chunk)
                await writer.drain()
        return int((await answer).split()[1])
    except ConnectionError:
        return int(answer.result().split()[1]) if answer.done() and not answer.exception() else "hung up"
    finally:
        writer.close()


async def test_input_past_each_limit_is_refused_under_a_memory_cap_without_being_read(served, session):
    facade = await served.stack.facade(served.broker)
    cap = psutil.Process(facade.pid).memory_info().data + 256 * MIB
    resource.prlimit(facade.pid, resource.RLIMIT_DATA, (cap, cap))
    head = b"POST /%s HTTP/1.1\r\nHost: facade\r\n%s\r\n\r\n"
    # No body follows, so an answer shows that none was waited for.
    for path, limit in ((b"verify", MAX_BODY_BYTES), (b"seed_session", MAX_BODY_BYTES), (b"read", MAX_ARGUMENT_BYTES)):
        assert await raw(facade, head % (path, b"Content-Length: %d" % (limit + 1))) == 413
    endless = [b"100000\r\n" + bytes(MIB) + b"\r\n"] * 1024
    assert await raw(facade, head % (b"verify", b"Transfer-Encoding: chunked"), *endless) == 413
    assert await raw(facade, b"POST /read HTTP/1.1\r\nCookie: ", *[b"x" * MIB] * 1024) in (400, "hung up")
    rollout = await Rollout(session, facade).seed()
    for path in ("verify", "close_session", "aggregate_metrics"):
        reply = await rollout.post(path, b'{"a":' * 1_000_000)
        assert (reply.status, "nested" in reply.text) == (400, True)
    assert "JSON" in await rollout.call("increment", b"[" * 1_000_000)
    nested = json.loads('{"a":' * 245 + "1" + "}" * 245)
    assert (await rollout.verify(response() | nested))["mask_sample"] is False


KEYS = ["split", "index", "task_id", "task_data", "resources_session_id", "episode_id", "rollout_id", "attempt"]
KEYS += ["responses_create_params", "tools", "name", "response", "output", "content", "text", "type", "role"]
KEYS += ["instance_config", "reward", "scores", "verify_responses", "do"]
texts = st.text(st.characters(exclude_categories=()), max_size=8) | st.sampled_from(["all", "message", "x" * 5000])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS) | texts, inner, max_size=4),
    max_leaves=12,
)
TEMPLATES = [{}, row(), row() | {"response": response()}]
TEMPLATES += [{"resources_session_id": "s", "episode_id": {"rollout_id": "r"}, "task_data": row()}]
changed = st.builds(
    lambda a, b: a | b, st.sampled_from(TEMPLATES), st.dictionaries(st.sampled_from(KEYS), values, max_size=2)
)
bodies = (changed | changed | values).map(lambda value: json.dumps(value).encode()) | st.binary(max_size=40)
visible = st.text(st.characters(min_codepoint=33, max_codepoint=126), max_size=40)
ROUTES = ["seed_session", "verify", "close_session", "aggregate_metrics", "increment", "ready", "metrics", "mcp"]
cookies = visible | st.from_regex(
    r"episode_broker=[0-9a-f]{32}\.[0-9]{1,12}\.[oucvx][lt]\.[0-9a-f]{0,8}", fullmatch=True
)


@settings(max_examples=600, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    method=st.sampled_from(["POST"] * 6 + ["GET", "DELETE"]),
    path=st.sampled_from(ROUTES) | st.sampled_from(ROUTES[:3]) | visible,
    body=bodies,
    cookie=st.none() | st.just("") | cookies,
)
def test_no_request_gets_a_server_error(served, method, path, body, cookie):
    async def send():
        async with gym_session() as session:
            rollout = await Rollout(session, served.facade).seed()
            header = f"episode_broker={rollout.cookies['episode_broker']}" if cookie is None else cookie
            reply = await session.request(method, f"{served.facade.url}/{path}", data=body, headers={"Cookie": header})
            assert reply.status < 500
            if method == "POST" and reply.content_type == "application/json":
                orjson.loads(await reply.read())
            await rollout.post("close_session")

    asyncio.run(send())
