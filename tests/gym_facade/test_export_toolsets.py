"""Which tasks an export plays, and what it makes of those that fail. The broker is scripted."""

import contextlib
from collections import Counter
from types import SimpleNamespace

import pytest

from broker.episodes import MAX_BODY_BYTES, MAX_TOOLS, BrokerError, Catalog, EpisodeFailed, Kind, Task, Tool
from gym_facade.export.folder import write_folders
from gym_facade.export.names import Names
from gym_facade.export.rows import Rows
from gym_facade.export.splits import Splits
from gym_facade.export.toolsets import MAX_FAILURES, SAMPLE_SIZE, Toolsets, learn_toolsets


class Scripted:
    """A fake `Client`. `answer(index, earlier_plays)` gives tools' names, or a failure's kind."""

    def __init__(self, answer):
        self.answer = answer
        self.played = Counter()

    @contextlib.asynccontextmanager
    async def play(self, bundle, split, index, task_id):
        answer = self.answer(index, self.played[index])
        self.played[index] += 1

        async def tools():
            if isinstance(answer, Kind):
                raise EpisodeFailed(answer, "it broke.")
            return list(map(Tool, answer))

        yield SimpleNamespace(tools=tools)


def tasks_of(count, toolset=""):
    return [Task("train", index, toolset=toolset) for index in range(count)]


async def test_each_task_that_names_no_toolset_has_its_own_tools_and_equal_lists_are_shared():
    tasks = tasks_of(600)
    found = await learn_toolsets(Scripted(lambda index, _: ["rare" if index == 431 else "usual"]), "", Catalog(tasks))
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
    found = await learn_toolsets(Scripted(lambda index, _: broken if index == 1 else ["fine"]), "", Catalog(tasks))
    assert [task in found for task in tasks] == [True, False, True]
    assert found.first_failure().startswith("task train[1]: ")
    assert cause in found.first_failure()


async def test_a_large_split_whose_sample_agrees_costs_only_the_sample_and_a_small_one_keeps_its_own_tools():
    tasks = [*tasks_of(250_000), Task("test", -1)]
    client = Scripted(lambda index, _: ["held" if index < 0 else "usual"])
    found = await learn_toolsets(client, "", Catalog(tasks))
    assert Counter(found.of(task)[0].name for task in tasks) == {"usual": 250_000, "held": 1}
    assert (client.played.total(), found.assumed) == (SAMPLE_SIZE + 1, 250_000 - SAMPLE_SIZE)


@pytest.mark.parametrize(
    "is_odd",
    [lambda index: index % 4 == 3, lambda index: 9001 <= index < 9009],
    ids=["in step with the sample", "a short run"],
)
@pytest.mark.parametrize("answer", [["odd"], Kind.DEPLOY_FAILED])
async def test_a_large_split_whose_sample_differs_or_fails_is_played_whole(is_odd, answer):
    tasks = tasks_of(4 * SAMPLE_SIZE)
    found = await learn_toolsets(Scripted(lambda index, _: answer if is_odd(index) else ["usual"]), "", Catalog(tasks))
    usual = [task for task in tasks if task in found and found.of(task) == [Tool("usual")]]
    assert (usual, found.assumed) == ([task for task in tasks if not is_odd(task.index)], 0)


@pytest.mark.parametrize("toolset", ["", "named"])
async def test_play_all_trusts_neither_a_sample_nor_a_toolsets_name(toolset):
    tasks = tasks_of(SAMPLE_SIZE + 1, toolset)
    client = Scripted(lambda *_: ["usual"])
    await learn_toolsets(client, "", Catalog(tasks), play_all=True)
    assert len(client.played) == len(tasks)


@pytest.mark.parametrize("kind", [Kind.LOST, Kind.DEPLOY_FAILED])
async def test_a_task_is_left_out_only_if_it_fails_twice(kind):
    client = Scripted(lambda index, earlier_plays: ["fine"] if index and earlier_plays else kind)
    found = await learn_toolsets(client, "", Catalog(tasks_of(4)))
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
        await learn_toolsets(Scripted(answer), "", Catalog(tasks))


async def test_a_large_bundle_that_cannot_be_played_is_refused_early():
    client = Scripted(lambda *_: Kind.DEPLOY_FAILED)
    with pytest.raises(BrokerError, match="it broke"):
        await learn_toolsets(client, "", Catalog(tasks_of(10 * MAX_FAILURES)))
    assert client.played.total() < 2 * MAX_FAILURES


def test_a_row_too_large_to_seed_is_refused_before_anything_is_written(tmp_path):
    task = Task("train", 0, prompt="\0" * (MAX_BODY_BYTES // len("\\u0000") + 1))
    toolsets = Toolsets()
    toolsets.add(task, [])
    files = {"app.py": ""} | Rows(Names("s"), Splits(Catalog([task])), toolsets).files()
    with pytest.raises(BrokerError, match=r"train\[0\] is over 64 MiB"):
        write_folders({tmp_path: files}, force=False)
    assert list(tmp_path.iterdir()) == []
