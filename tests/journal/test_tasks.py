"""`episode-broker tasks`, and the filters of `episodes`."""

import asyncio
import contextlib
import json
import signal
import statistics
import sys

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.client import Client
from broker.episodes import Kind
from broker.journal.episodes import list_episodes
from broker.journal.tasks import list_tasks
from broker.wire import broker_pb2 as pb
from tests.counting import row
from tests.journal.filling import journal_of, rows_of
from tests.stack import Rollout, until

HOUR = 3600
NOON = 1_800_000_000


def results(store, **query):
    return [result for page in list_tasks(store, pb.ListTasksRequest(**query)) for result in page.results]


def rewards(store, **query):
    return [each.events[-1].ended.reward for each in list_episodes(store, pb.ListEpisodesRequest(**query))]


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.floats(-1e6, 1e6) | st.just("broken"), min_size=1, max_size=30))
def test_the_figures_are_those_of_the_scored_episodes_alone(tmp_path_factory, outcomes):
    with journal_of(tmp_path_factory.mktemp("journal"), map(rows_of, outcomes)) as store:
        (result,) = results(store)
    scored = [outcome for outcome in outcomes if outcome != "broken"]
    assert (result.scored, result.masked) == (len(scored), len(outcomes) - len(scored))
    if scored:
        figures = (statistics.fmean(scored), statistics.pstdev(scored), min(scored), max(scored))
        assert (result.mean, result.spread, result.lowest, result.highest) == pytest.approx(figures, abs=1e-6)


def test_the_largest_rewards_give_finite_figures(tmp_path):
    with journal_of(tmp_path, map(rows_of, [sys.float_info.max, -sys.float_info.max] * 2)) as store:
        (result,) = results(store)
    assert (abs(result.mean) < 1e293, result.spread) == (True, sys.float_info.max)


def test_tasks_that_teach_nothing_come_first(tmp_path):
    played = {
        "varied": [0, 1, "once"],
        "hard": [0, 0.1],
        "solved": [0.1, 0.1, 0.1, "once"],
        "broken": ["an old reason", "the latest reason"],
        "new": [0.3, None],
        "unlucky": ["once"],
    }
    with journal_of(tmp_path, [rows_of(outcome, task) for task in played for outcome in played[task]]) as store:
        (page,) = list_tasks(store, pb.ListTasksRequest())
        (first_page,) = list_tasks(store, pb.ListTasksRequest(limit=1))
    assert [(result.task, result.finding) for result in page.results] == [
        ("broken", "always masked"),
        ("solved", "same reward"),
        *((task, "") for task in ("unlucky", "hard", "new", "varied")),
    ]
    assert (page.results[0].failure.reason, page.results[1].spread) == ("the latest reason", 0)
    assert (len(first_page.results), first_page.total) == (1, 6)
    assert first_page.findings == {"always masked": 1, "same reward": 1}


@pytest.mark.parametrize(
    ("by_version", "spread", "finding"),
    [
        ({"old": [1] * 20, "new": [0.25] * 20}, 0, "same reward"),
        ({"one": [0.1 + 0.2, 0.3]}, 0, "same reward"),
        ({"old": [1], "new": [0]}, 0, ""),
        ({"old": [0, 1], "new": [5, 6]}, 0.5, ""),
        ({"one": [0, 1e-9]}, 5e-10, ""),
    ],
)
def test_only_a_true_difference_within_one_version_is_a_spread(tmp_path, by_version, spread, finding):
    episodes = [rows_of(reward, version=name) for name, rewards in by_version.items() for reward in rewards]
    with journal_of(tmp_path, episodes) as store:
        (result,) = results(store)
    assert (result.spread, result.finding) == (pytest.approx(spread, abs=0), finding)


def test_a_cancelled_episode_says_nothing_of_its_task(tmp_path):
    cancelled = [rows_of("an admin cancelled it.", task, kind=Kind.CLOSED) for task in "aaaab"]
    with journal_of(tmp_path, [*cancelled, rows_of(1, "b")]) as store:
        assert [(each.task, each.scored, each.masked) for each in results(store)] == [("b", 1, 0)]


def test_episodes_are_chosen_and_parted_by_bundle_job_and_time(tmp_path):
    episodes = [
        rows_of(1, at=NOON),
        rows_of(2, at=NOON + 10, job="eval"),
        rows_of(4, at=NOON + HOUR + 10),
        rows_of(8, at=NOON + HOUR + 20, bundle="other"),
    ]
    with journal_of(tmp_path, episodes) as store:

        def means(**query):
            return [(each.job, each.since, each.mean) for each in results(store, **query)]

        assert means(bundle="other") == [("", 0, 8)]
        assert means(job="eval") == [("", 0, 2)]
        assert means(since=NOON + 5, until=NOON + HOUR + 15) == [("", 0, 3)]
        assert means(bundle="b", by_job=True) == [("eval", 0, 2), ("j", 0, 2.5)]
        assert means(bundle="b", period=HOUR) == [("", NOON, 1.5), ("", NOON + HOUR, 4)]
        assert means(bundle="b", period=HOUR, since=NOON - 5) == [("", NOON - 5, 1.5), ("", NOON + HOUR - 5, 4)]


@pytest.mark.parametrize("why", ["recorded", "probe"])
def test_an_episode_that_is_no_rollout_is_not_counted(tmp_path, why):
    with journal_of(tmp_path, [rows_of(1), rows_of(0, **{why: True})]) as store:
        assert [(each.scored, each.mean) for each in results(store)] == [(1, 1)]


def test_rollouts_of_one_whole_row_are_one_task_in_either_flow(tmp_path):
    asked = {"responses_create_params": {"input": "2+2?"}, "answer": 4}
    typed = {"resources_session_id": "s", "episode_id": {}, "task_data": dict(reversed(asked.items()))}
    rows = [asked | {"_ng_rollout_index": 0}, asked | {"_rowidx": 7}, typed, asked | {"answer": 5}]
    written = [json.dumps(each).encode() for each in rows] + [b"not JSON", b'{"a":' * 900 + b"1" + b"}" * 900]
    with journal_of(tmp_path, [rows_of(number, row=each) for number, each in enumerate(written)]) as store:
        found = results(store)
        assert [each.scored for each in found] == [3, 1, 1, 1]
        assert rewards(store, task=found[0].task) == [2, 1, 0]


def test_episodes_are_chosen_by_task_and_reward_and_a_mask_is_no_zero(tmp_path):
    episodes = [rows_of(0, "a"), rows_of("broken", "a"), rows_of(None, "a"), rows_of(0.5, "a"), rows_of(-1, "b")]
    with journal_of(tmp_path, episodes) as store:
        assert rewards(store, max_reward=0) == [-1, 0]
        assert rewards(store, min_reward=0, max_reward=0) == [0]
        assert rewards(store, task="A", min_reward=0.1) == [0.5]
        assert len(rewards(store, task="a")) == 4
        assert len(rewards(store, task="train[0]")) == 5


async def test_the_command_reads_the_same_from_a_broker_and_from_its_folder(stack, session):
    folder = stack.folder / "kept"
    broker = await stack.broker(f"--state-dir={folder}")
    facade = await stack.facade(broker, "--job=tr\x1b[31main")
    for count in (1, 3):
        await Rollout(session, facade, row(1)).count_to(count)
        await Rollout(session, facade, row(2)).count_to(0)
        broken = await Rollout(session, facade, row(3)).seed()
        await broken.call("act", {"do": "raise", "message": "no \x1b[31mdisk"})

    for where in (f"--broker={broker.address}", f"--state-dir={folder}"):
        _, printed = await stack.run("episode-broker", "tasks", where, "--json", "--since=1h")
        assert [
            (each["task"], each["plays"], each["mean"], each["spread"], each["finding"])
            for each in map(json.loads, printed.splitlines())
        ] == [
            ("count-3", 2, None, None, "always masked"),
            ("count-2", 2, 0.02, 0, "same reward"),
            ("count-1", 2, pytest.approx(2.01), pytest.approx(1), None),
        ]
    _, table = await stack.run("episode-broker", "tasks", where, "--by-job", "--every=1d", "--since=1h", "--limit=3")
    assert "no \\x1b[31mdisk" in table and "tr\\x1b[31main" in table and "\x1b" not in table
    assert "3 lines: 1 always masked; 1 always the same reward, which teaches GRPO nothing.\n" in table
    _, listed = await stack.run("episode-broker", "episodes", where, "--json", "--task=count-1", "--max-reward=2")
    assert json.loads(listed)["reward"] == 1.01


async def test_a_long_answer_comes_whole_and_a_reader_that_goes_leaves_no_process(stack):
    folder = stack.folder / "kept"
    folder.mkdir()
    with journal_of(folder, (rows_of(number % 7, f"task-{number // 2}") for number in range(40_000))):
        pass
    broker = await stack.broker(f"--state-dir={folder}")
    client = Client(broker.address)
    names = [result.task async for page in client.list_tasks(pb.ListTasksRequest()) for result in page.results]
    assert sorted(names) == sorted(f"task-{number}" for number in range(20_000))

    def scans():
        return set(psutil.Process(broker.pid).children()) - workers

    async def keep_reading():  # a scan may end before it has been seen
        while True:
            async for _ in client.list_tasks(pb.ListTasksRequest()):
                pass

    def has_stopped_a_scan():
        for scan in scans():
            with contextlib.suppress(psutil.NoSuchProcess):
                scan.suspend()
                return scan.status() == psutil.STATUS_STOPPED
        return False

    workers = set(psutil.Process(broker.pid).children())
    reading = asyncio.create_task(keep_reading())
    await until(has_stopped_a_scan)
    reading.cancel()
    await until(lambda: not scans(), "the end of the scan")


async def test_a_frozen_broker_is_given_up(stack):
    broker = await stack.broker()
    broker.signal(signal.SIGSTOP)
    code, output = await stack.run("episode-broker", "tasks", f"--broker={broker.address}", "--broker-timeout=0.5")
    assert (code, output.startswith(f"error: no broker answers at {broker.address}")) == (1, True), output
