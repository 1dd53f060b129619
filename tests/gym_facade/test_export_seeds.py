"""`gym-facade export --tasks`, and its rows through a broker. Gym plays them in tests/ecosystem."""

import asyncio
import io
import json

import pandas
import pytest

from broker.episodes import Kind
from examples.real_gym import read_rows
from tests import counting
from tests.sources.rollouts import PARAMS, TypedRollout
from tests.stack import Rollout, Stack, assert_masked
from tests.upstreams import ROOT

STEADY = ["quiz", "constant", "unprompted", "prompted", "tool-quiz"]
UNSTEADY = {
    "unseeded": "differed in numbers",
    "in-turn": "differed in numbers",
    "with-id": "differed in episode_id",
    "with-time": "differed in began",
    "with-date": "holds today's date",
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory, openenv_server):
    """One broker, with a bundle for each environment."""
    stack = Stack(tmp_path_factory.mktemp("shared"))
    sources = [f"{name}={openenv_server.url}/{name}" for name in [*STEADY, *UNSTEADY]]
    try:
        yield asyncio.run(stack.broker(*sources, "--workers=1", "--capacity=8", source=None))
    finally:
        stack.close()


class Exported:
    def __init__(self, folder, said):
        self.folder = folder
        self.said = said

    def rows(self, split="train"):
        return read_rows(self.folder / f"data/{split}.jsonl")


@pytest.fixture
def export(stack, shared, tmp_path):
    async def export(source, *arguments, root="root", status=0):
        broker = [] if ":" in source else [f"--broker={shared.address}"]
        command = ["export", source, tmp_path / root, "--name=quiz", f"--package={ROOT}", *broker, *arguments]
        ended, said = await stack.run("gym-facade", *command)
        assert ended == status, said
        return Exported(tmp_path / root / "resources_servers/quiz", said)

    return export


def prompt_of(row):
    return row[PARAMS]["input"][0]["content"]


def tools_of(row):
    return [tool["name"] for tool in row[PARAMS]["tools"]]


def first_observation(row):
    return json.loads(prompt_of(row).rpartition("\n\n")[2])


async def solved(rollout, tool="step"):
    """By what the model is shown, and nothing else."""
    await rollout.seed()
    if "observe" in tools_of(rollout.row):
        first = json.loads(await rollout.call("observe"))
    else:
        first = first_observation(rollout.row)
    await rollout.call(tool, {"total": sum(first.get("metadata", first)["numbers"])})
    verdict = await rollout.verify()
    return verdict["failure_reason"] or verdict["reward"]


async def test_each_row_has_a_seed_the_tools_and_its_first_observation_whichever_broker_is_asked(
    export, openenv_server
):
    arguments = ["--tasks=20", "--instructions=Add them."]
    shared, own = await asyncio.gather(
        export("quiz", *arguments), export(f"{openenv_server.url}/quiz", *arguments, root="own")
    )
    train, validation = shared.rows(), shared.rows("validation")
    assert [row["reset"] for row in train] == [{"seed": seed} for seed in range(1, 21)]
    assert [row["reset"]["seed"] for row in validation] == [1_000_000_001, 1_000_000_002]
    assert (prompt_of(train[0]), tools_of(train[0])) == ('Add them.\n\n{"numbers":[137,582]}', ["step"])
    for name in ("train", "validation", "typed/train", "typed/validation"):
        assert (own.folder / f"data/{name}.jsonl").read_bytes() == (shared.folder / f"data/{name}.jsonl").read_bytes()


async def test_rows_play_in_both_flows_and_after_pandas_and_a_stale_one_is_masked(export, stack, session, shared):
    showing, observing, facade = await asyncio.gather(
        export("quiz", "--tasks=2", '--reset={"scale": 1000}'),
        export("quiz", "--tasks=2", "--observe", root="observing"),
        stack.facade(shared, "--bundle=quiz"),
    )
    rows = showing.rows() + observing.rows()
    assert first_observation(rows[0]) == {"numbers": [137_000, 582_000]}
    assert tools_of(rows[-1]) == ["observe", "step"]
    frame = pandas.read_json(io.StringIO("\n".join(map(json.dumps, rows))), lines=True)
    for row in rows + json.loads(frame.to_json(orient="records")):
        for flow in (Rollout, TypedRollout):
            assert await solved(flow(session, facade, row)) == 1

    stale = await Rollout(session, facade, rows[0] | {"reset": rows[1]["reset"]}).seed()
    assert_masked(await stale.verify(), Kind.BAD_ROW, "not the one in the row's prompt")


async def test_the_question_of_an_mcp_environments_reset_reaches_the_model(export, stack, session, shared):
    exported, facade = await asyncio.gather(
        export("tool-quiz", "--tasks=1"), stack.facade(shared, "--bundle=tool-quiz")
    )
    assert await solved(Rollout(session, facade, exported.rows()[0]), "answer") == 1


@pytest.mark.parametrize(("name", "cause"), UNSTEADY.items())
async def test_where_a_seed_does_not_fix_the_first_observation_the_rows_offer_observe(export, name, cause):
    exported = await export(name, "--tasks=2")
    assert cause in exported.said
    for row in exported.rows() + exported.rows("validation"):
        assert (tools_of(row), row["observe"], "observation_digest" in row) == (["observe", "step"], True, False)
        assert "Call `observe` first" in prompt_of(row)
        assert "numbers" not in prompt_of(row)


async def test_one_observation_for_every_seed_is_remarked_on(export):
    exported = await export("constant", "--tasks=2")
    assert "Every seed gave the same first observation" in exported.said
    assert first_observation(exported.rows()[1]) == {"numbers": [2, 3]}


async def test_tasks_that_are_listed_without_prompts_get_rows_only_with_tasks(export, stack, session, shared):
    exported, without, facade = await asyncio.gather(
        export("unprompted", "--tasks=2"),
        export("unprompted", root="without"),
        stack.facade(shared, "--bundle=unprompted"),
    )
    assert "--tasks N writes rows" in without.said
    assert not (without.folder / "data").exists()
    rows = exported.rows() + exported.rows("test")
    places = [(row["reset"]["split"], row["reset"]["index"]) for row in rows]
    assert places == [("train", 0), ("train", 1), ("test", 0), ("test", 1)]
    assert [await solved(Rollout(session, facade, row)) for row in rows] == [1] * 4


@pytest.mark.parametrize(
    ("source", "arguments", "told"),
    [
        ("prompted", ["--tasks=2"], "lists its own. Leave --tasks out"),
        (counting.SOURCE, ["--tasks=2"], "no http:// address. Leave --tasks out"),
        ("quiz", ["--instructions=Add."], "Pass --tasks N too"),
        ("quiz", ["--tasks=2", '--reset={"seed": 1}'], "a JSON object without a seed"),
    ],
)
async def test_what_cannot_be_seeded_is_refused_with_the_fix(export, source, arguments, told):
    exported = await export(source, *arguments, status=1)
    assert told in exported.said
    assert not exported.folder.exists()
