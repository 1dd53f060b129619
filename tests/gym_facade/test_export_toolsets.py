"""Which tasks an export plays, and what it makes of those that fail. The broker is scripted."""

import contextlib
from types import SimpleNamespace

import pytest

from broker.episodes import MAX_BODY_BYTES, MAX_TOOLS, BrokerError, Catalog, EpisodeFailed, Kind, Task, Tool
from gym_facade.export.folder import write_folder
from gym_facade.export.names import Names
from gym_facade.export.rows import row_files
from gym_facade.export.splits import Splits
from gym_facade.export.toolsets import MAX_FAILURES, Toolsets, learn_toolsets


class Scripted:
    """Stands where `Client` does. `answer(index, earlier_plays)` gives tools' names, or a failure's kind."""

    def __init__(self, answer):
        self.answer = answer
        self.played = []

    @contextlib.asynccontextmanager
    async def play(self, bundle, split, index, task_id):
        answer = self.answer(index, self.played.count(index))
        self.played.append(index)

        async def tools():
            if isinstance(answer, Kind):
                raise EpisodeFailed(answer, "it broke.")
            return list(map(Tool, answer))

        yield SimpleNamespace(tools=tools)


def tasks_of(count, toolset=""):
    return [Task("train", index, toolset=toolset) for index in range(count)]


async def test_each_task_that_names_no_toolset_has_its_own_tools_and_equal_lists_are_shared():
    tasks = tasks_of(600)
    found = await learn_toolsets(Scripted(lambda index, _: ["rare" if index == 431 else "usual"]), "", tasks)
    assert [task.index for task in tasks if found.of(task) == [Tool("rare")]] == [431]
    assert len({id(found.of(task)) for task in tasks}) == 2


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (Kind.DEPLOY_FAILED, "it broke"),
        (Kind.LOST, "it broke"),
        (["verify"], '"verify" cannot be called'),
        (list(map(str, range(MAX_TOOLS + 1))), "4097 tools"),
    ],
)
async def test_a_task_whose_row_would_be_masked_is_left_out_and_named(broken, cause):
    tasks = tasks_of(3)
    found = await learn_toolsets(Scripted(lambda index, _: broken if index == 1 else ["fine"]), "", tasks)
    assert [task in found for task in tasks] == [True, False, True]
    assert found.first_failure().startswith("task train[1]: ")
    assert cause in found.first_failure()


async def test_tasks_that_were_lost_with_a_neighbours_worker_are_played_again():
    client = Scripted(lambda index, earlier_plays: ["fine"] if index and earlier_plays else Kind.LOST)
    found = await learn_toolsets(client, "", tasks_of(4))
    assert [task.index for task in found.failures] == [0]


@pytest.mark.parametrize(
    ("tasks", "answer"),
    [
        (tasks_of(3), lambda index, _: Kind.DEPLOY_FAILED if index else ["fine"]),
        (tasks_of(3), lambda index, _: ["fine"] if index else Kind.BROKER_UNREACHABLE),
        ([*tasks_of(3), Task("train", 3, toolset="a")], lambda index, _: Kind.DEPLOY_FAILED if index == 3 else []),
    ],
    ids=["most tasks", "the broker", "a toolset's task"],
)
async def test_a_failure_that_is_more_than_one_tasks_ends_the_export(tasks, answer):
    with pytest.raises(BrokerError, match=r"cannot find the tools of task train\[\d\]: it broke\. Try"):
        await learn_toolsets(Scripted(answer), "", tasks)


async def test_a_large_bundle_that_cannot_be_played_is_refused_early():
    client = Scripted(lambda *_: Kind.DEPLOY_FAILED)
    with pytest.raises(BrokerError, match="it broke"):
        await learn_toolsets(client, "", tasks_of(10 * MAX_FAILURES))
    assert len(client.played) < 2 * MAX_FAILURES


def test_a_row_too_large_to_seed_is_refused_before_anything_is_written(tmp_path):
    task = Task("train", 0, prompt="\0" * (MAX_BODY_BYTES // len("\\u0000") + 1))
    toolsets = Toolsets()
    toolsets.add(task, [])
    files = {"app.py": ""} | row_files(Names("s"), Splits(Catalog([task])), toolsets)
    with pytest.raises(BrokerError, match=r"train\[0\] is over 64 MiB"):
        write_folder(tmp_path, files, force=False)
    assert list(tmp_path.iterdir()) == []
