import contextlib
import json
import resource
import shutil
import sqlite3
import stat
from pathlib import Path

import pytest

from broker.client import Client
from broker.episodes import Kind
from broker.wire import broker_pb2 as pb
from tests.counting import SOURCE, row
from tests.stack import Rollout, assert_masked, status

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1.sqlite"


@pytest.fixture
def folder(stack):
    (stack.folder / "kept").mkdir()
    return stack.folder / "kept"


async def episodes(stack, *arguments):
    code, output = await stack.run("episode-broker", "episodes", "--json", *arguments)
    assert code == 0, output
    return [json.loads(line) for line in output.splitlines()]


async def test_a_masked_reply_leads_to_its_timeline_live_and_from_the_folder(stack, session, folder):
    broker = await stack.broker(f"--state-dir={folder}")
    facade, other = await stack.facade(broker, "--job=train"), await stack.facade(broker, "--job=eval")
    await Rollout(session, other, row(1)).count_to(1)
    rollout = await Rollout(session, facade, row(2)).seed()
    await rollout.call("increment")
    await rollout.call("act", {"do": "raise", "message": "disk \x1b[31mfull"})
    episode = (await rollout.verify())["broker_episode"]
    await Rollout(session, facade, row(3)).seed()

    async def check(where, last):
        listed = await episodes(stack, where)
        assert [(each["index"], each["state"]) for each in listed] == [(1, "scored"), (2, "masked"), (3, last)]
        assert [each["reward"] for each in await episodes(stack, where, "--job=eval", "--since=1h")] == [1.01]
        assert (await episodes(stack, where, "--failed", "--bundle=Counting"))[0]["episode"] == episode
        assert (
            await episodes(stack, where, "--bundle=other") == await episodes(stack, where, "--since=2999-01-01") == []
        )
        timeline = await episodes(stack, where, episode)
        events = ["seeded", "placed", "started", "called", "answered", "called", "ended"]
        assert ([line["event"] for line in timeline], timeline[3]["tool"]) == (events, "increment")
        for arguments in ([], [episode]):
            assert "disk \\x1b[31mfull" in (await stack.run("episode-broker", "episodes", where, *arguments))[1]

    await check(f"--broker={broker.address}", "open")
    broker.signal(2)
    await broker.ended()
    await check(f"--state-dir={folder}", "masked")


async def test_its_files_are_private_and_a_second_broker_is_refused(stack, session):
    broker = await stack.broker(f"--state-dir={stack.folder / 'new'}")
    await Rollout(session, await stack.facade(broker)).count_to(1)
    paths = [stack.folder / "new", *(stack.folder / "new").glob("journal*"), stack.folder / "new" / "lock"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700] + [0o600] * 5
    code, output = await stack.run("episode-broker", "serve", SOURCE, "--listen=127.0.0.1:0", f"--state-dir={paths[0]}")
    assert (code, output) == (
        1,
        f"error: another broker is using {paths[0]}. Stop it, or choose another --state-dir.\n",
    )


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(statement)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: execute(path, "PRAGMA application_id = 1"), "some other program's database"),
        (lambda path: execute(path, "PRAGMA user_version = 2"), "has format 2, and this release reads up to format 1"),
    ],
)
async def test_another_programs_or_a_newer_releases_file_is_refused_and_left_alone(stack, folder, spoil, cause):
    path = Path(shutil.copy(FORMAT_1, folder / "journal.sqlite"))
    spoil(path)
    before = path.read_bytes()
    for command in (("serve", SOURCE, "--listen=127.0.0.1:0"), ("episodes",)):
        code, output = await stack.run("episode-broker", *command, f"--state-dir={folder}")
        assert (code, output.count("\n"), cause in output) == (1, 1, True), output
    assert path.read_bytes() == before


async def test_with_a_full_disk_rollouts_go_on_and_the_next_run_does_not_trust_what_was_open(stack, session, folder):
    broker = await stack.broker(f"--state-dir={folder}", "--replay")
    facade = await stack.facade(broker)
    finished = Rollout(session, facade, adopts=False)
    verdict = await finished.count_to(1)
    rollout = await Rollout(session, facade, adopts=False).seed()
    size = (folder / "journal.sqlite-wal").stat().st_size
    resource.prlimit(broker.pid, resource.RLIMIT_FSIZE, (size, size))
    assert [await rollout.call("increment") for _ in range(3)] == ["1", "2", "3"]
    assert (await Rollout(session, facade).count_to(2))["reward"] == 2
    assert "Free some space" in (await status(broker))["journal_error"]
    assert broker.output.count("Playing on without a journal") == 1
    await broker.restart()
    assert await finished.verify() == verdict
    assert_masked(await rollout.verify(), Kind.LOST, "may be missing")


async def test_a_journal_of_format_1_opens_whole(stack, folder):
    shutil.copy(FORMAT_1, folder / "journal.sqlite")
    where = f"--state-dir={folder}"
    scored, masked, replayed, left_open = listed = await episodes(stack, where)
    assert [(each["task_id"], each["job"], each["state"], each.get("reward")) for each in listed] == [
        ("count-1", "train", "scored", 2.01),
        ("count-2", "train", "masked", None),
        ("count-3", "train", "scored", 1.03),
        ("count-4", "train", "open", None),
    ]
    kinds = {line["event"] for each in (scored, replayed) for line in await episodes(stack, where, each["episode"])}
    assert kinds | {"rebuilding"} == {field.name for field in pb.Event.DESCRIPTOR.oneofs_by_name["kind"].fields}
    broker = await stack.broker(where, "--journal-age=1e9", f"other={SOURCE}", source=None)
    async with Client(broker.address) as client:
        verdicts = [await client.episode(each["episode"]).verify() for each in (scored, masked, left_open)]
    assert [(verdict.reward, verdict.failure and verdict.failure.kind) for verdict in verdicts] == [
        (2.01, None),
        (0, Kind.ENVIRONMENT_ERROR),
        (0, Kind.LOST),
    ]


async def test_a_journal_of_format_1_takes_transcripts_and_keeps_its_format(stack, session, folder):
    path = shutil.copy(FORMAT_1, folder / "journal.sqlite")
    where = f"--state-dir={folder}"
    before = {
        each["episode"]: await episodes(stack, where, each["episode"]) for each in (await episodes(stack, where))[:3]
    }
    broker = await stack.broker(where, "--journal-age=1e9")
    verdict = await Rollout(session, await stack.facade(broker)).count_to(1)
    assert {episode: await episodes(stack, where, episode) for episode in before} == before
    timeline = await episodes(stack, where, verdict["broker_episode"])
    assert [line["output"] for line in timeline if "output" in line] == ["1"]
    with contextlib.closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
