import asyncio
import contextlib
import json
import os
import ssl
import subprocess
import sys
import tomllib

import httpx
import pytest
import trustme
from packaging.requirements import Requirement

from broker.episodes import Answer, BrokerError, EpisodeFailed, Kind, Output
from broker.settings.options import BundleTable
from broker.sources.forwarding.calls import END_TURN_TOOL, ENDED
from broker.sources.protocol import BadArguments
from broker.sources.spec import ACCEPTED_AGENTENV
from examples.generate import problem
from tests import bundles
from tests.sources.bundle_plays import call, failure_of, leftovers, playing, processes, stored, until
from tests.upstreams import ROOT

in_both_lanes = pytest.mark.parametrize("episode_api", [False, True], ids=["fast lane", "episode API"])


async def test_a_bundle_lists_its_splits_prompts_and_turns_by_name(serve, folder):
    _, tasks = await serve(bundles.counter(folder), sandbox="local")

    assert [(task.split, task.index, task.task_id, task.prompt) for task in tasks] == [
        ("all", 0, "to-2", "Count to 2."),
        ("all", 1, "to-3", "Count to 3."),
        ("hard", 0, "to-3", "Count to 3."),
    ]
    assert len({task.toolset for task in tasks}) == 1
    assert {(task.system_prompt, task.turns) for task in tasks} == {("You count.", 2)}


async def test_a_task_with_a_further_step_has_a_toolset_of_its_own(serve, folder, tmp_path):
    other = bundles.second_turn_tool(tmp_path / "other")
    (other / "tasks/to-3.json").replace(bundles.counter(folder) / "tasks/to-3.json")

    _, tasks = await serve(folder)

    assert tasks[0].toolset != tasks[1].toolset


@in_both_lanes
async def test_a_copy_of_the_workshop_plays_to_a_full_reward_and_leaves_nothing(serve, folder, scratch):
    written = set(bundles.workshop_copy(folder).rglob("*"))
    source, tasks = await serve(folder, "value=0.75,report=0.25")
    before, day = stored(scratch), problem(5)

    async with playing(source, tasks[5]) as episode:
        assert [tool.name for tool in episode.tools] == ["view", "book", "cancel", "end_turn"]
        assert "rush job" in (await call(episode, "end_turn")).text
        for job, (machine, start) in day.solution.items():
            assert not (await call(episode, "book", job=job, machine=machine, start=start)).is_error
        # Either of these finds the process if its worker is killed.
        [process] = processes(scratch)
        assert process.environ()["AGENT_ENV_LOCAL_SANDBOX_DIR"] == os.environ["AGENT_ENV_LOCAL_SANDBOX_DIR"]
        worth = sum(job["value"] for job in [*day.jobs.values(), day.rush])
        verdict = await episode.score(Answer(f"Booked value: {worth}"))

    assert (verdict.reward, verdict.components, verdict.failure) == (1, {"value": 0.75, "report": 0.25}, None)
    assert leftovers(scratch) == []
    assert stored(scratch) == before
    assert set(folder.rglob("*")) == written


@in_both_lanes
async def test_the_models_mistakes_come_back_to_it_and_are_scored(serve, folder):
    source, tasks = await serve(bundles.counter(folder))
    async with playing(source, tasks[0]) as episode:
        assert await call(episode, "subtract") == Output.unknown_tool("subtract")
        assert (await call(episode, "add", amount="many")).is_error
        assert (await call(episode, "add", amount="x" * 5_000_000)).is_error
        complaint = await call(episode, "complain")
        assert complaint.is_error and "the counter is tired" in complaint.text
        deep = b'{"amount":' + b"[" * 300 + b"]" * 300 + b"}"
        for tool, arguments in [("add", b"{"), ("add", b"[1]"), ("add", deep), ("end_turn", b'{"response": 7}')]:
            with pytest.raises(BadArguments):
                await episode.call(tool, arguments)
        assert await call(episode, "add", amount=1) == Output("1")
        verdict = await episode.score(Answer())

    assert (verdict.reward, verdict.failure) == (0.5, None)


@in_both_lanes
async def test_a_second_turn_brings_its_prompt_and_its_tools_and_the_last_ends_the_episode(serve, folder):
    source, tasks = await serve(bundles.second_turn_tool(folder))
    async with playing(source, tasks[0]) as episode:
        assert episode.tools[-1] == END_TURN_TOOL
        picture = await call(episode, "picture")
        assert picture.text == "Here it is.\n[image: image/png, 5 bytes]"
        assert json.loads(picture.blocks)[1]["data"] == "MTIzNDU="
        await call(episode, "add", amount=1)
        assert await call(episode, "double") == Output.unknown_tool("double")
        assert await call(episode, "end_turn", response="one") == Output("Check your count.")
        assert await call(episode, "double") == Output("2")
        assert await call(episode, "end_turn") == ENDED
        assert await call(episode, "add", amount=-2) == ENDED
        assert (await episode.score(Answer("too late"))).reward == 1


@in_both_lanes
async def test_scoring_gives_the_last_reply_to_the_first_open_turn(serve, folder):
    source, tasks = await serve(bundles.counter(folder, reply_score=True), "reply")
    async with playing(source, tasks[0]) as episode:
        verdict = await episode.score(Answer("done"))

    assert (verdict.reward, verdict.scores, verdict.components) == (1, {"count": 0, "reply": 1}, {})


@pytest.mark.parametrize("episode_api", [True])
async def test_a_turn_may_outlast_the_tasks_own_timeout_and_is_not_polled_meanwhile(serve, folder, caplog):
    path = bundles.workshop_copy(folder) / "tasks/day-00.json"
    steps = json.loads(path.read_text())
    path.write_text(json.dumps([s | {"timeout_seconds": 0} if s["type"] == "prompt_agent" else s for s in steps]))
    source, tasks = await serve(folder, "value")

    async with playing(source, tasks[0]) as episode:
        with caplog.at_level("INFO", "httpx"):
            for _ in range(20):
                await call(episode, "view")
        assert (await episode.score(Answer())).failure is None

    requests = [record.getMessage() for record in caplog.records if record.name == "httpx"]
    assert len(requests) >= 20
    assert sum("/a2a " in request for request in requests) <= 2


@pytest.mark.parametrize("episode_api", [True])
async def test_an_episode_closes_in_mid_turn_although_a_step_beside_the_turn_has_failed(serve, folder, scratch):
    source, tasks = await serve(bundles.counter(folder))

    async with asyncio.timeout(60), playing(source, tasks[0]) as episode:
        await call(episode, "add", amount=1)
        episode._run._context.metadata["failed_steps"] = [{"step_id": "beside", "is_fatal": True}]

    assert leftovers(scratch) == []


@in_both_lanes
async def test_an_environment_that_dies_in_a_call_is_lost(serve, folder, scratch):
    source, tasks = await serve(bundles.counter(folder))
    async with playing(source, tasks[0]) as episode:
        assert (await failure_of(call(episode, "die"))).kind == Kind.LOST
    assert leftovers(scratch) == []


@in_both_lanes
async def test_an_environment_that_dies_between_calls_is_lost_not_scored_zero(serve, folder, scratch):
    source, tasks = await serve(bundles.counter(folder))
    async with playing(source, tasks[0]) as episode:
        for process in processes(scratch):
            process.kill()
        await until(lambda: not processes(scratch))
        assert (await failure_of(episode.score(Answer()))).kind == Kind.LOST


@pytest.mark.parametrize(
    ("options", "kind", "reason"),
    [
        ({"verifier": "kills"}, Kind.LOST, 'environment "counter"'),
        ({"verifier": "crashes"}, Kind.SCORING_FAILED, "the verifier slipped"),
        ({"verifier": "crashes", "tolerant": True}, Kind.SCORING_FAILED, "no score"),
        ({"verifier": "nan"}, Kind.SCORING_FAILED, "not a finite number"),
    ],
)
@in_both_lanes
async def test_a_failure_while_scoring_is_masked(serve, folder, scratch, options, kind, reason):
    source, tasks = await serve(bundles.counter(folder, **options))
    async with playing(source, tasks[0]) as episode:
        try:
            failure = (await episode.score(Answer())).failure
        except EpisodeFailed as failed:
            failure = failed.failure

    assert failure.kind == kind and reason in failure.reason
    assert leftovers(scratch) == []


@pytest.mark.parametrize("tolerant", [False, True])
@in_both_lanes
async def test_a_failed_deploy_gives_its_cause_and_leaves_nothing(serve, folder, scratch, tolerant):
    source, tasks = await serve(bundles.counter(folder, deploy="fails", tolerant=tolerant))
    before = stored(scratch)

    failure = await failure_of(source.start(tasks[0]))

    assert failure.kind == Kind.DEPLOY_FAILED and "no counter is in stock" in failure.reason
    assert leftovers(scratch) == []
    assert stored(scratch) == before


@in_both_lanes
async def test_a_cancelled_deploy_leaves_nothing(serve, folder, scratch):
    source, tasks = await serve(bundles.counter(folder, deploy="hangs"))
    starting = asyncio.create_task(source.start(tasks[0]))
    await until(lambda: any(scratch.glob("sandboxes/*/started")))

    starting.cancel()
    await asyncio.wait([starting])

    assert starting.cancelled()
    assert leftovers(scratch) == []


@in_both_lanes
async def test_an_episode_cancelled_at_any_point_leaves_nothing_and_spares_its_neighbour(serve, scratch):
    source, tasks = await serve(bundles.WORKSHOP, "value")
    before = stored(scratch)

    async def play():
        episode = await source.start(tasks[0])
        try:
            await episode.score(Answer())
        finally:
            await episode.close()

    async with playing(source, tasks[1]) as neighbour:
        for delay in (1e-9, 0.002, 0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(play(), delay)
        await call(neighbour, "end_turn")
        assert (await neighbour.score(Answer("Booked value: 0"))).scores == {"value": 0, "report": 1}

    assert leftovers(scratch) == []
    assert stored(scratch) == before


@in_both_lanes
async def test_the_users_own_config_and_registered_entities_are_used(serve, folder, tmp_path):
    """The bundle names one verifier in the user's store and one in the user's `@local` store."""
    bundles.counter(folder)
    os.environ["AGENT_ENV_CONFIG"] = str((folder / ".agentenv/config.toml").rename(tmp_path / "mine.toml"))
    sys.path.append(str(folder))
    ids = {2: "registered", 3: "@local/mine/verifier"}
    script = "from agent_env.artifact import FileArtifact\nfrom agent_env.store import routing\n"
    script += "routing.enable_namespace_routing()\n"
    for target, name in ids.items():
        verifier = (folder / f"artifacts/reach-{target}").rename(tmp_path / f"reach-{target}") / "verify.py"
        script += f"FileArtifact.put(id={name!r}, description='', file_path={str(verifier)!r})\n"
        task = folder / f"tasks/to-{target}.json"
        task.write_text(task.read_text().replace(f"reach-{target}", name))
    subprocess.run([sys.executable, "-c", script], check=True)
    source, tasks = await serve(folder)

    async def play(task):
        async with playing(source, task) as episode:
            await call(episode, "add", amount=1)
            return (await episode.score(Answer())).reward

    assert await asyncio.gather(*map(play, tasks[:2])) == [1 / 2, 1 / 3]


@in_both_lanes
async def test_a_sandbox_is_asked_to_live_for_the_tasks_time_and_the_brokers_waits(serve, folder):
    bundles.counter(folder, deploy="fails")
    environment = folder / "counter_env.py"
    environment.write_text(environment.read_text().replace('"no counter is in stock"', "_['ttl_seconds']"))
    bundles.edit_steps(folder, "to-3", env={"ttl_seconds": 60})
    source, tasks = await serve(folder, sandbox_wait=999.5)

    reasons = [(await failure_of(source.start(task))).reason for task in (tasks[0], tasks[1], tasks[1])]

    assert [reason.split()[-1] for reason in reasons] == ["8200", "1060", "1060"]


def test_the_brokers_waits_are_those_that_can_pass_while_a_sandbox_is_up():
    table = BundleTable(source="x", deploy_timeout=1, warm_timeout=10, idle_timeout=100, call_timeout=1000)
    assert table.spec.sandbox_wait == 1111


@pytest.mark.parametrize("how", ["deploy_agent", "add_skills"])
async def test_a_task_with_skills_is_left_out_by_name_and_the_others_keep_their_index(serve, folder, caplog, how):
    skills = {"skills": [{"name": "tally", "description": "Counts.", "skill_md": "Add one at a time."}]}
    bundles.counter(folder)
    if how == "deploy_agent":
        bundles.edit_steps(folder, "to-2", agent=skills)
    else:
        added = {"id": "learn", "type": "add_skills", "skills": [{"name": "tally", "description": "d", "body": "Add."}]}
        bundles.insert_step(folder, "to-2", added, before="first")

    _, tasks = await serve(folder)

    assert [(task.split, task.index, task.task_id) for task in tasks] == [("all", 1, "to-3"), ("hard", 0, "to-3")]
    assert "left out: task 'to-2' gives the model skills" in caplog.text


async def test_a_large_bundle_shows_progress_and_leaves_no_lock_for_each_task(
    serve, folder, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("broker.sources.agentenv.bundle._MANY_TASKS", 40)
    monkeypatch.setattr("broker.sources.agentenv.bundle._PROGRESS_SECONDS", 0)
    task = (bundles.counter(folder) / "tasks/to-2.json").read_text()
    for number in range(38):
        (folder / f"tasks/z-{number:02}.json").write_text(task.replace("Count to 2.", f"Task {number}."))

    with caplog.at_level("INFO", "broker.opening"):
        _, tasks = await serve(folder)

    assert [task.prompt for task in tasks[2:40]] == [f"Task {number}." for number in range(38)]
    assert caplog.messages[0] == 'opening "bundle": reading 40 tasks'
    assert 'opening "bundle": 17 of 40 tasks are stored' in caplog.messages
    assert 0 < len(list((tmp_path / "home/agent-env/locks").iterdir())) < 10


async def test_clients_with_the_default_trust_share_a_tls_context_and_others_keep_their_own(serve, folder, tmp_path):
    await serve(bundles.counter(folder))

    def context(**options):
        return httpx.AsyncHTTPTransport(**options)._pool._ssl_context

    shared = context()
    assert context() is shared and shared.verify_mode == ssl.CERT_REQUIRED
    assert context(verify=False).verify_mode == ssl.CERT_NONE
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    os.environ["SSL_CERT_FILE"] = str(tmp_path / "ca.pem")
    assert len(context().get_ca_certs()) == 1


@pytest.mark.parametrize("version", ["0.9.1340", "0.10.0"])
async def test_a_version_of_agentenv_that_we_do_not_accept_is_refused(serve, folder, monkeypatch, version):
    monkeypatch.setattr("importlib.metadata.version", lambda _: version)
    with pytest.raises(BrokerError, match=f'agentenv-framework is {version}, .* "agentenv" extra'):
        await serve(bundles.counter(folder))


def test_the_extra_installs_just_the_version_that_takes_the_fast_lane():
    from broker.sources.agentenv.lanes import KNOWN_VERSIONS

    known = KNOWN_VERSIONS["agentenv-framework"][-1]
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["agentenv"]
    assert {each.name: each.specifier for each in map(Requirement, extra)}["agentenv-framework"] == f"=={known}"
    assert known in ACCEPTED_AGENTENV


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        ({}, {}, "--reward with one of 'count', 'reply'"),
        ({}, {"reward": "speed"}, "--reward can name: 'count', 'reply'"),
        ({}, {"reward": "count", "sandbox": "cloud"}, "Unknown sandbox backend: 'cloud'"),
        ({"tasks/to-2.json": "[{"}, {}, "to-2.json"),
        ({"evals/all.toml": 'tasks = ["to-2"]'}, {}, "Rename it"),
        ({"counter_env.py": "undefined_name"}, {}, "undefined_name"),
        ({".agentenv/config.toml": "[envs"}, {}, "config.toml"),
    ],
)
async def test_what_the_user_must_fix_is_said_in_one_line(serve, folder, files, options, expected):
    bundles.counter(folder, reply_score=True)
    for name, text in files.items():
        (folder / name).write_text(text)

    with pytest.raises(BrokerError) as raised:
        await serve(folder, **options)

    assert expected in str(raised.value) and "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("./no/such/folder", "there is no folder"),
        ("no-such-bundle", "neither a folder nor an installed bundle"),
        ("hello", "prompts no agent"),
    ],
)
async def test_a_source_that_is_no_playable_bundle_is_refused(serve, source, expected):
    with pytest.raises(BrokerError, match=expected):
        await serve(source, sandbox="local")
