import asyncio
import contextlib
import os
import random
import shutil
import sqlite3

import pytest

from broker.episodes import BrokerError, Kind
from broker.journal import damage
from broker.journal.file import Damaged
from broker.journal.reader import Reader
from broker.journal.store import Store
from broker.journal.writer import Journal
from broker.wire import broker_pb2 as pb
from tests.journal.filling import journal_of, rows_of
from tests.stack import Rollout, assert_masked, until

FILE = "journal.sqlite"
LOG = "journal.sqlite-wal"
PAGE = 4096


def write_journal(folder, *, killed):
    """Returns its one open episode, which is the newest."""
    left_open = rows_of(None, output="so far")
    running = folder / "running"
    running.mkdir()
    with journal_of(running, [*(rows_of(1.0, output="done") for _ in range(200)), left_open]):
        if killed:
            shutil.copytree(running, folder, dirs_exist_ok=True)
    if not killed:
        shutil.copytree(running, folder, dirs_exist_ok=True)
    shutil.rmtree(running)
    return {left_open[0].episode: [row.event for row in left_open]}


def overwrite(path, offset, data=b"\xff" * 64):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def execute(folder, statement):
    with contextlib.closing(sqlite3.connect(folder / FILE, isolation_level=None)) as db:
        db.execute(statement)


def spoil_an_old_page(folder):
    path = folder / FILE
    with contextlib.closing(Store(folder)) as store:
        middle = list(store.entries(0))[100].first.SerializeToString()
    overwrite(path, path.read_bytes().rindex(middle) // PAGE * PAGE)


def contents(folder):
    return {name: (folder / name).read_bytes() for name in (FILE, LOG) if (folder / name).exists()}


def kept_aside(folder):
    return list(folder.glob("damaged-*"))


@contextlib.asynccontextmanager
async def started(folder):
    journal = Journal(folder, max_bytes=1 << 30, max_age=1e9)
    running = asyncio.create_task(journal.run(lambda: None))
    try:
        yield journal
    finally:
        journal.close()
        await running


SPOILT_AFTER_A_KILL = {
    "emptied": lambda folder: os.truncate(folder / FILE, 0),
    "removed, without its log": lambda folder: (folder / FILE).unlink(),
    "a bad header in the log": lambda folder: overwrite(folder / LOG, 0),
    "a bad frame in the log": lambda folder: overwrite(folder / LOG, 8 * PAGE),
    "the log cut short": lambda folder: os.truncate(folder / LOG, 8 * PAGE),
    "the log removed": lambda folder: (folder / LOG).unlink(),
}
SPOILT_AFTER_A_STOP = {
    "emptied": lambda folder: os.truncate(folder / FILE, 0),
    "cut short": lambda folder: os.truncate(folder / FILE, 4 * PAGE),
    "a bad header": lambda folder: overwrite(folder / FILE, 0),
    "a bad schema": lambda folder: overwrite(folder / FILE, PAGE - 100),
    "bad events": lambda folder: execute(folder, "UPDATE events SET event = x'ffff'"),
    "events of another type": lambda folder: execute(folder, "UPDATE events SET event = 1"),
    "an end that the index lacks": lambda folder: execute(folder, "UPDATE events SET mark = 0 WHERE seq = 3"),
    "a lost call": lambda folder: execute(folder, "UPDATE events SET seq = seq + 1 WHERE seq = 602"),
}


@pytest.mark.parametrize(
    ("killed", "spoil"),
    [pytest.param(True, spoil, id=f"killed, {name}") for name, spoil in SPOILT_AFTER_A_KILL.items()]
    + [pytest.param(False, spoil, id=f"stopped, {name}") for name, spoil in SPOILT_AFTER_A_STOP.items()],
)
async def test_a_damaged_journal_is_kept_as_it_was_and_reported_once(tmp_path, caplog, killed, spoil):
    write_journal(tmp_path, killed=killed)
    spoil(tmp_path)
    before = contents(tmp_path)
    async with started(tmp_path) as journal:
        assert journal.open_episodes() == {}
        journal.append("new", pb.Event(seeded={}))
    async with started(tmp_path) as journal:
        assert (list(journal.open_episodes()), journal.error) == (["new"], "")
    [aside] = kept_aside(tmp_path)
    assert before.items() <= contents(aside).items()
    [report] = caplog.messages
    assert f"It is kept in {aside}." in report


async def test_a_bad_page_in_the_past_costs_no_open_episode(tmp_path):
    left_open = write_journal(tmp_path, killed=False)
    spoil_an_old_page(tmp_path)
    for _ in range(2):
        async with started(tmp_path) as journal:
            assert journal.open_episodes() == left_open
        assert len(kept_aside(tmp_path)) == 1


async def test_a_large_journal_is_checked_after_the_start_and_kept_aside_at_the_next(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(damage, "MAX_BYTES_CHECKED_AT_START", PAGE)
    left_open = write_journal(tmp_path, killed=False)
    spoil_an_old_page(tmp_path)
    async with started(tmp_path) as journal:
        assert not kept_aside(tmp_path)
        await until(lambda: "The next start keeps it aside" in caplog.text, "the report")
        journal.append("new", pb.Event(seeded={}))
    async with started(tmp_path) as journal:
        assert list(journal.open_episodes()) == [*left_open, "new"]
    assert len(kept_aside(tmp_path)) == 1


@pytest.mark.parametrize("one_episode", [False, True])
async def test_damage_that_only_a_question_meets_is_reported_and_kept_aside(tmp_path, caplog, one_episode):
    left_open = write_journal(tmp_path, killed=False)
    execute(tmp_path, "UPDATE events SET event = x'ffff', episode = 'spoilt' WHERE seq = 300")
    execute(tmp_path, "UPDATE events SET episode = 'spoilt' WHERE seq = 298")
    async with started(tmp_path) as journal:
        with pytest.raises(Damaged):
            async for _ in Reader(journal).episodes(pb.ListEpisodesRequest(episode="spoilt" * one_episode)):
                pass
        assert "the journal is damaged" in caplog.text
    async with started(tmp_path) as journal:
        assert journal.open_episodes() == left_open
    assert len(kept_aside(tmp_path)) == 1


@pytest.mark.parametrize("killed", [False, True])
async def test_a_sound_journal_stays_where_it_is(tmp_path, caplog, killed):
    left_open = write_journal(tmp_path, killed=killed)
    async with started(tmp_path) as journal:
        assert journal.open_episodes() == left_open
    journal.verdict("asked after the end")
    async with started(tmp_path):
        assert not kept_aside(tmp_path)
    assert "damaged" not in caplog.text


async def test_a_journal_that_its_owner_removed_whole_is_no_damage(tmp_path, caplog):
    write_journal(tmp_path, killed=True)
    for path in tmp_path.glob(f"{FILE}*"):
        path.unlink()
    for _ in range(2):
        async with started(tmp_path):
            assert not caplog.messages


def test_no_random_damage_ends_a_start_with_a_traceback_or_loses_the_file(tmp_path):
    write_journal(tmp_path, killed=False)
    chance = random.Random(0)
    outcomes = set()
    for number in range(100):
        folder = tmp_path / str(number)
        folder.mkdir()
        shutil.copy(tmp_path / FILE, folder)
        offset = chance.randrange(chance.choice([100, PAGE, (folder / FILE).stat().st_size]))
        overwrite(folder / FILE, offset, chance.randbytes(chance.choice([1, 64])))
        before = (folder / FILE).read_bytes()
        try:
            damage.take_over(folder)
        except BrokerError as error:
            assert "some other program's" in str(error) or "has format" in str(error)
        [place] = kept_aside(folder) or [folder]
        assert (place / FILE).read_bytes() == before
        outcomes.add(place == folder)
    assert outcomes == {False, True}


async def test_a_broker_whose_log_lost_calls_masks_their_episode_and_plays_on(stack, session):
    folder = stack.folder / "kept"
    broker = await stack.broker(f"--state-dir={folder}", "--replay")
    facade = await stack.facade(broker)
    rollout = await Rollout(session, facade).seed()
    await rollout.call("increment")
    size = (folder / LOG).stat().st_size
    await rollout.call("increment")
    await broker.kill()
    os.truncate(folder / LOG, size)

    await broker.start().listening()
    [aside] = kept_aside(folder)
    assert f"events are missing. It is kept in {aside}." in broker.output
    assert_masked(await rollout.verify(), Kind.LOST, "")
    assert (await Rollout(session, facade).count_to(2))["reward"] == 2
    code, output = await stack.run("episode-broker", "episodes", f"--state-dir={aside}")
    assert (code, output.startswith("warning: "), "count-0" in output) == (0, True, True), output
