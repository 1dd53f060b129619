"""Rows that were exported before their bundle was edited."""

import asyncio
import io
import json
from dataclasses import replace

import pandas as pd
import pytest

from broker.cli.rows import read_rows
from broker.client import Client
from broker.episodes import Catalog, EpisodeFailed, Kind, Task, TaskIndex
from broker.rows.row import Row
from broker.workers.validation.results import validate_catalog
from broker.workers.validation.tasks import validate_task
from tests import bundles, counting, editable
from tests.releases import RELEASES, Release
from tests.sources.rollouts import TypedRollout
from tests.stack import Rollout, assert_masked, until, workers

TASK = Task("train", 0, "a", "Add\nthem.", "Be exact.", turns=1, row=b'{"x": 1, "y": 2}')
CHANGED = "has changed since the row was exported. Export the rows again."


def index_of(*ids, **other_splits):
    splits = {"train": ids} | other_splits
    return TaskIndex(Catalog([Task(split, *task) for split in splits for task in enumerate(splits[split])]))


def digest(**changes):
    return validate_task(replace(TASK, **changes)).digest


def rows_in(path):
    return [row for _, row in read_rows(path)]


@pytest.mark.parametrize("old_index", [0, 2, 9])
@pytest.mark.parametrize(("written", "own"), [("b", "b"), ("7", "007"), ("1.5", "1.50")])
def test_a_row_finds_its_task_by_id_when_its_index_has_moved(old_index, written, own):
    assert index_of("new", own, "c").find(Task("train", old_index, written)) == Task("train", 1, own)


def test_an_id_that_several_tasks_have_counts_only_at_its_own_index():
    index = index_of("twin", "other", "twin", "twin")
    assert index.find(Task("train", 2, "twin")).index == 2
    with pytest.raises(EpisodeFailed, match='Several tasks of the split have the id "twin"'):
        index.find(Task("train", 1, "twin"))


def test_a_task_that_has_left_the_rows_split_is_not_played_from_another():
    with pytest.raises(EpisodeFailed, match='No task of the split has the id "b"'):
        index_of("a", "c", eval=["b"]).find(Task("train", 1, "b"))


def test_a_split_is_read_once_however_many_of_its_rows_have_moved():
    index = index_of("new", "a", "b")
    index.find(Task("train", 0, "a"))
    del index.splits["train"][1:]
    assert index.find(Task("train", 1, "b")).index == 2


def test_a_digest_is_the_same_in_every_release():
    assert (digest(), digest(digest="v1")) == ("t-a36ac037f67f4c06", "t-7cea2dfe268ca4aa")


@pytest.mark.parametrize(
    "change", [{"prompt": "Add."}, {"system_prompt": ""}, {"turns": 2}, {"row": b'{"x": 2}'}, {"row": b"\xff"}]
)
def test_a_digest_follows_what_the_catalog_says_of_a_task_unless_the_source_has_its_own(change):
    assert digest(**change) != digest()
    assert digest(**change, digest=1) == digest(digest=1) != digest(**change, digest=2)


def test_a_digest_ignores_a_tasks_place_and_how_it_was_saved():
    assert digest(split="eval", index=5, prompt="Add\r\nthem.", row=b'{\r\n  "y": 2,\r\n  "x": 1\r\n}') == digest()


def test_a_digest_survives_pandas_whatever_text_the_source_gave():
    index = TaskIndex(validate_catalog(Catalog([Task("train", 0, digest="0042"), Task("train", 1, digest="1e5")])))
    lines = [json.dumps({"split": "train", "index": t.index, "task_digest": t.digest}) for t in index.catalog.tasks]
    frame = pd.read_json(io.StringIO("\n".join([*lines, '{"split": "train", "index": 0}'])), lines=True)
    assert [index.find(Row(row).task).digest for row in frame.to_dict("records")] == ["0042", "1e5", "0042"]


async def test_after_an_edit_only_the_changed_tasks_rows_are_masked(stack, session):
    editable.write_tasks(stack, kept=1, changed=2)
    code, output = await stack.run("gym-facade", "export", editable.SOURCE, stack.folder, "--name=old")
    assert code == 0, output
    data = stack.folder / "resources_servers/old/data"
    kept, changed = rows_in(data / "all.jsonl")
    editable.write_tasks(stack, added=3, kept=1, changed=4)
    broker = await stack.broker("--workers=0", source=editable.SOURCE)
    facade = await stack.facade(broker)

    async def seeded():
        rows = (kept, changed, changed | {"task_digest": None})
        return [await Rollout(session, facade, row).seed() for row in rows]

    restored = await seeded()
    await broker.restart()
    early = await seeded()
    stack.worker(broker)
    await until(lambda: workers(broker, "ready"))
    for rollouts in (restored, early, await seeded()):
        of_kept, of_changed, of_unchecked = [await rollout.verify() for rollout in rollouts]
        assert (of_kept["reward"], of_unchecked["reward"]) == (1, 4)
        assert_masked(of_changed, Kind.BAD_ROW, f'task "changed" {CHANGED}')

    inputs = [row["task_input"] for row in rows_in(data / "typed/all.jsonl")]
    typed_rows = [each.pop("task_data") | each for each in inputs]
    of_kept, of_changed = [await TypedRollout(session, facade, row).count_to(0) for row in typed_rows]
    assert of_kept["reward"] == 1
    assert_masked(of_changed, Kind.BAD_ROW, CHANGED)

    rows = f"--rows={data / 'typed/all.jsonl'}"
    warm = stack.run("episode-broker", "warm", "Editable", f"--broker={broker.address}", rows)
    check = stack.run("episode-broker", "check", editable.SOURCE, rows, "--index=1")
    for code, output in await asyncio.gather(warm, check):
        assert code == 1 and f'task "changed" {CHANGED}' in output, output


async def test_an_agentenv_tasks_digest_follows_its_own_steps_alone(stack):
    old = bundles.counter(stack.folder / "old")
    new = bundles.counter(stack.folder / "new", verifier="nan", deploy="fails")
    resaved = new / "tasks/to-2.json"
    resaved.write_text(json.dumps(json.loads(resaved.read_text()), indent=4, sort_keys=True), newline="\r\n")
    bundles.edit_steps(new, "to-3", second={"prompt": "Count again."})
    broker = await stack.broker(old, new, "--workers=1", source=None)

    async def digests(bundle):
        _, catalog = await Client(broker.address).describe(bundle)
        return {task.task_id: task.digest for task in catalog.tasks}

    before = await digests("old")
    after = await digests("new")
    assert {name: before[name] == after[name] for name in before} == {"to-2": True, "to-3": False}


@pytest.mark.parametrize("commit", RELEASES)
async def test_a_released_export_still_plays_and_can_be_exported_over(served, stack, session, commit):
    export = ["export", "Counting", stack.folder, f"--broker={served.broker.address}", f"--package={stack.folder}"]
    (stack.folder / "pyproject.toml").write_text('[project]\nname = "episode-broker"\n')
    path = stack.folder / "resources_servers/Counting/data/all.jsonl"
    released = Release(commit, stack.folder / "released").start(stack, "gym-facade", *export)
    assert await released.ended() == 0, released.output
    old_row = rows_in(path)[3]

    code, output = await stack.run("gym-facade", *export)

    assert code == 0, output
    new_row = rows_in(path)[3]
    assert new_row.keys() == old_row.keys()
    for row in (old_row, new_row):
        assert (await Rollout(session, served.facade, row).count_to(1))["reward"] == counting.reward_for(3, 1)
