"""Which lane a task takes, and that the model and the verifiers cannot tell the lanes apart."""

import asyncio
import json
import os
import re
from dataclasses import replace

import pytest

from broker.episodes import FAST_LANE, Answer, EpisodeFailed, Kind, Output
from broker.sources.protocol import BadArguments
from examples import ledger_policy, policy
from tests import bundles
from tests.sandbox.fork.caches import shared_cache
from tests.sandbox.fork.notebook import LEDGER
from tests.sources.bundle_plays import call, leftovers, playing, processes, until

RECORDS_ITS_RUN = """
import dataclasses, json, os

async def verify(mcp_url, run):
    seen = json.dumps(dataclasses.asdict(run), default=lambda value: type(value).__name__)
    with open(os.environ["RUNS"], "a") as file:
        print(seen, file=file)
    return [{"score": 1}]
"""
ODD_TOOLS = """
from mcp.server.fastmcp import Context

@server.tool()
def echo(value: object = None) -> str:
    return repr(value)

@server.tool()
async def chatty(context: Context) -> str:
    await context.info("one moment")
    return "line\\r\\n\\ndata: and another"

@server.tool()
def nothing() -> list[str]:
    return []

@server.tool()
def large() -> str:
    return "x" * 3_000_000

@server.tool()
def caller(context: Context) -> str:
    request = context.request_context.request
    return f"{request.client.port} {request.headers['mcp-session-id']}"

server.run("""
REFUSES = """
from starlette.middleware.base import BaseHTTPMiddleware

async def refuse(request, call_next):
    asked = await request.json() if request.method == "POST" else {}
    match asked.get("params", {}).get("arguments", {}).get("amount"):
        case 1:
            return JSONResponse({"jsonrpc": "2.0", "id": asked["id"], "error": {"code": -32602, "message": "not 1"}})
        case 2:
            return JSONResponse({"jsonrpc": "2.0", "id": asked["id"], "result": {"content": 2}})
        case int(status) if status > 400:
            return JSONResponse("no", status)
    return await call_next(request)

import uvicorn
uvicorn.run(BaseHTTPMiddleware(server.streamable_http_app(), refuse), port=server.settings.port)
"""


def with_server(folder, ending):
    """The counter, whose server has `ending` ahead of, or in place of, its last line."""
    path = bundles.counter(folder) / "envs/counter/env.toml"
    server = bundles.SERVER.replace("server.run(", ending if ending.endswith("(") else f"{ending}\nserver.run(")
    path.write_text(path.read_text().replace(json.dumps(bundles.SERVER), json.dumps(server)))
    return folder


async def play_through(source, task, play):
    """All that the worker would be given. `play` makes calls with the function that it gets, and returns its reply."""
    seen = []
    try:
        async with playing(source, task) as episode:

            async def make(tool, arguments):
                try:
                    output = await episode.call(tool, json.dumps(arguments).encode())
                except BadArguments as mistake:
                    output = Output(str(mistake), is_error=True)
                output = replace(output, text=re.sub(r"127\.0\.0\.1:\d+", "HOST", output.text))
                seen.append((output, episode.tools))
                return output.text

            seen.append(episode.tools)
            seen.append(await episode.score(Answer(await play(make))))
    except EpisodeFailed as failed:
        seen.append(failed.failure.kind)
    return seen


async def in_both_lanes(source, task, play):
    assert task.lane == FAST_LANE
    fast = await play_through(source, task, play)
    assert fast == await play_through(source, replace(task, lane="the episode API"), play)
    return fast


def calling(*calls, reply=""):
    async def play(make):
        for each in calls:
            await make(*each)
        return reply

    return play


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"agent": {"role": "clerk"}}, 'step "agent" sets role'),
        ({"first": {"max_conversation_turns": 3}}, 'step "first" sets max_conversation_turns'),
        ({"first": {"live_trajectory": True}}, 'step "first" sets live_trajectory'),
        ({"second": {"trajectory_output_prefix": "s3://kept/"}}, 'step "second" sets trajectory_output_prefix'),
        ({"second": {"depends_on": ["agent"]}}, 'step "second" does not wait for the one before it'),
        ({"second": {"prompt": ""}}, 'step "second" has an empty prompt'),
        (
            {"first": {"context_id": "a"}, "second": {"context_id": "a", "prompt": "Count to 2."}},
            'step "second" repeats a prompt in one conversation',
        ),
    ],
)
async def test_a_task_that_uses_what_is_not_listed_takes_the_episode_api_alone(serve, folder, fields, why):
    bundles.edit_steps(bundles.counter(folder), "to-2", **fields)
    _, tasks = await serve(folder)
    assert [task.lane for task in tasks[:2]] == [f"the episode API, because {why}", FAST_LANE]


async def test_a_step_that_is_not_listed_takes_the_episode_api(serve, folder):
    bundles.insert_step(bundles.counter(folder), "to-2", {"id": "anew", "type": "reset_env", "env_id": "counter"})
    _, tasks = await serve(folder)
    assert tasks[0].lane == 'the episode API, because step "anew" is a reset_env'


@pytest.mark.parametrize("episode_api", [True])
async def test_the_flag_sends_every_task_through_the_episode_api(serve, folder):
    _, tasks = await serve(bundles.counter(folder))
    assert {task.lane for task in tasks} == {"the episode API, because --episode-api is set"}


async def test_a_version_that_is_not_listed_plays_through_the_episode_api_and_says_so(
    serve, folder, monkeypatch, request, caplog
):
    from broker.sources.agentenv import lanes

    monkeypatch.setitem(lanes.KNOWN_VERSIONS, "agentenv-framework", ("0.9.1",))
    lanes.unknown_version.cache_clear()
    request.addfinalizer(lanes.unknown_version.cache_clear)
    source, tasks = await serve(bundles.counter(folder))

    assert caplog.text.count("every task takes the episode API") == 1
    assert re.match(r"the episode API, because agentenv-framework is \S+, and .* knows only 0.9.1$", tasks[0].lane)
    assert (await play_through(source, tasks[0], calling(("add", {"amount": 1}))))[-1].reward == 0.5


@pytest.mark.parametrize(
    ("bundle", "options", "player"),
    [(bundles.WORKSHOP, {"reward": "value=0.9,report=0.1"}, policy), (LEDGER, {"sandbox": "fork"}, ledger_policy)],
    ids=["workshop", "ledger"],
)
async def test_every_example_task_reads_and_scores_the_same_in_both_lanes(
    serve, tmp_path_factory, bundle, options, player
):
    async def play(make):
        history = []
        while isinstance(action := player.next_action("", history), policy.Call):
            history.append(policy.Step(*action, await make(*action)))
        return action

    os.environ.update(shared_cache(tmp_path_factory))
    source, tasks = await serve(bundle, **options)
    rewards = {(await in_both_lanes(source, task, play))[-1].reward for task in tasks if task.split == "all"}
    assert len(rewards) > 16


async def test_odd_arguments_and_outputs_read_the_same_in_both_lanes(serve, folder):
    values = [None, 10**30, 1e-320, "é\0😀", {"a": None, "": [1.0, True]}, "x" * 5_000_000]
    calls = [("echo", {"value": value}) for value in values]
    calls += [(tool, {}) for tool in ("chatty", "large", "picture", "complain", "add", "absent", "nothing")]
    source, tasks = await serve(with_server(folder, ODD_TOOLS))

    _, *outputs, verdict = await in_both_lanes(source, tasks[0], calling(*calls))

    assert [output.text for output, _ in outputs[:5]] == list(map(repr, values[:5]))
    assert outputs[-1][0].text == '{"result":[]}'
    assert verdict.failure is None


@pytest.mark.parametrize(("amount", "lost"), [(1, False), (413, False), (2, True), (404, True), (500, True)])
async def test_a_refusal_is_the_models_and_a_broken_reply_is_not_in_both_lanes(serve, folder, amount, lost):
    source, tasks = await serve(with_server(folder, REFUSES))

    seen = await in_both_lanes(source, tasks[0], calling(("add", {"amount": amount})))

    assert seen[-1] == Kind.LOST if lost else (seen[1][0].is_error, seen[-1].failure) == (True, None)


@pytest.mark.parametrize("shared", [None, "one conversation"])
async def test_a_verifier_is_shown_the_same_run_in_both_lanes(serve, folder, tmp_path, monkeypatch, shared):
    monkeypatch.setenv("RUNS", str(tmp_path / "runs"))
    (bundles.counter(folder) / "artifacts/reach-2/verify.py").write_text(RECORDS_ITS_RUN)
    bundles.edit_steps(folder, "to-2", first={"context_id": shared}, second={"context_id": shared})
    records = {"type": "env_outcome_verifier", "env_id": "counter", "file_artifact_id": "reach-2"}
    bundles.insert_step(folder, "to-2", records | {"id": "early"}, before="first")
    bundles.insert_step(folder, "to-2", records | {"id": "of-first", "prompt_id": "first"})
    (folder / "tasks/to-3.json").write_text((folder / "tasks/to-2.json").read_text())
    source, tasks = await serve(folder, "count")

    for first, last in [("", ' {"é": 1}\n'), ("Done.", "")]:
        calls = [("add", {"amount": 1}), ("complain", {}), ("end_turn", {"response": first})]
        await in_both_lanes(source, tasks[0], calling(*calls, reply=last))
        runs = (tmp_path / "runs").read_text().splitlines()[-6:]
        assert runs[:3] == runs[3:]
        assert [[turn["reply"]["text"] for turn in json.loads(run)["_turns"]] for run in runs[:3]] == [
            [],
            [last],
            [first],
        ]


@pytest.mark.parametrize("second_system_prompt", [None, "", "You count.", "You check."])
async def test_every_listed_step_and_field_plays_the_same_in_both_lanes(serve, folder, second_system_prompt):
    bundles.counter(folder, second_tool=True, reply_score=True)
    named = {"agent_name": "clerk"}
    for_an_agent = {"model": "m", "effort": "low", "harness": "h", "max_turns": 1, "max_thinking_tokens": 1}
    for_a_sandbox = {"cpu": 1, "memory_mb": 1, "disk_size_gb": 1, "ttl_seconds": 1, "metadata": {"a": "b"}}
    agent = {"agent_description": "d", "env_vars": {"A": "b"}, "env_step_id": "env", "enable_docker": True}
    bundles.edit_steps(
        folder,
        "to-2",
        env=for_a_sandbox,
        agent=named | for_a_sandbox | agent | {"a2a_agent_id": "absent", "depends_on": ["env"]},
        first=named | for_an_agent | {"timeout_seconds": 0, "poll_interval_seconds": 99, "model_params": {"top_p": 1}},
        second=named | {"system_prompt": second_system_prompt, "depends_on": ["first", "unlock"]},
        count={"verifier_id": "counted"},
        reply={"verifier_id": "replied"},
    )
    third = {"id": "third", "type": "prompt_agent", "prompt": "Once more.", "system_prompt": "You count."}
    bundles.insert_step(folder, "to-2", third | named, before="count")
    both = {"verifier_ids": ["counted", "replied"], "score_aggregator": "weighted_average"}
    bundles.insert_step(folder, "to-2", {"id": "both", "type": "aggregate_verifiers", **both})
    (folder / "tasks/to-3.json").write_text((folder / "tasks/to-2.json").read_text())
    source, tasks = await serve(folder, "both")

    calls = [("add", {"amount": 1}), ("end_turn", {"response": "done"}), ("picture", {}), ("end_turn", {})]
    seen = await in_both_lanes(source, tasks[0], calling(*calls))

    assert seen[-1].scores == {"count": 0.5, "reply": 1, "both": 0.75}


@pytest.mark.parametrize(("tolerant", "ending"), [(False, Kind.ENVIRONMENT_ERROR), (True, 0.5)])
async def test_a_step_that_fails_between_turns_ends_the_same_in_both_lanes(serve, folder, tolerant, ending):
    bundles.counter(folder, second_tool=True, tolerant=tolerant)
    bundles.edit_steps(folder, "to-2", unlock={"directives": [{"service": "counter", "uri": "urn:absent"}]})
    source, tasks = await serve(folder)

    last = (await in_both_lanes(source, tasks[0], calling(("add", {"amount": 1}))))[-1]

    assert getattr(last, "reward", last) == ending


async def test_a_turn_of_the_fast_lane_has_one_session_and_keeps_its_connection(serve, folder, monkeypatch):
    monkeypatch.setattr("broker.sources.agentenv.tool_session._STREAM_END_SECONDS", 60)
    monkeypatch.setattr("broker.sources.agentenv.tool_session.KEEP_ALIVE_SECONDS", 60)
    source, tasks = await serve(with_server(folder, ODD_TOOLS))
    async with playing(source, tasks[0]) as episode:
        [first] = {(await call(episode, "caller")).text for _ in range(5)}
        await call(episode, "end_turn")
        second = (await call(episode, "caller")).text
    assert first.split()[1] != second.split()[1]


async def test_a_close_during_a_call_that_hangs_leaves_nothing(serve, folder, scratch):
    hangs = "@server.tool()\ndef hang() -> str:\n    open('hanging', 'w')\n    __import__('time').sleep(600)\n"
    source, tasks = await serve(with_server(folder, hangs))
    async with playing(source, tasks[0]) as episode:
        hanging = asyncio.create_task(episode.call("hang", b"{}"))
        await until(lambda: any(scratch.glob("sandboxes/*/hanging")))
        assert processes(scratch)
        hanging.cancel()
        await asyncio.wait([hanging])
    assert leftovers(scratch) == []
