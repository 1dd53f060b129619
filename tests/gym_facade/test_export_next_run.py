"""`export --learnable`, and the export of a config. Gym runs a mix in tests/ecosystem."""

import tomllib
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from broker.episodes import BrokerError, Verdict
from examples.real_gym import read_rows
from gym_facade.export.mix import interleaved, rows_for_each
from gym_facade.export.options import ExportOptions, band_in
from gym_facade.export.request import read_request
from gym_facade.replies import with_components
from tests.curation.played import write
from tests.stack import Rollout, response

PAYS = """
from broker.sources import Environment

class Pays(Environment):
    tasks = {{name: [{{"prompt": f"Say {{name}} {{n}}."}} for n in range(size)] for name, size in {}.items()}}

    def score(self, reply):
        return float(reply)
"""


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def export(stack, root):
    async def run(source, *flags, status=0):
        code, output = await stack.run("gym-facade", "export", source, root, *flags)
        assert code == status, output
        return output

    return run


def source_in(folder, name, **sizes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.py").write_text(PAYS.format(sizes))
    return folder / f"{name}.py"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def indices(path):
    return [row["index"] for row in read_rows(path)]


async def test_a_file_a_folder_and_a_broker_drop_the_same_tasks(stack, session, export, root):
    source = source_in(stack.folder / "own", "pays", train=6, eval=2)
    server = root / "resources_servers/pays"
    broker = await stack.broker(f"--state-dir={stack.folder / 'kept'}", source=source)
    facade = await stack.facade(broker)
    await export(source)
    rows = read_rows(server / "data/train.jsonl") + read_rows(server / "data/eval.jsonl")
    said = [[0] * 4, [1] * 4, [0, 1, 1, 1], [1, 1, 1, "masked"], [], [0.5] * 4, [1] * 4, []]
    played = []
    for row, rewards in zip(rows, said, strict=True):
        played += [await (await Rollout(session, facade, row).seed()).verify(response(str(each))) for each in rewards]
    rollouts = write(stack.folder / "rollouts.jsonl", played)

    for origin in (rollouts, stack.folder / "kept", broker.address):
        output = await export(source, f"--learnable={origin}")
        assert (indices(server / "data/train.jsonl"), indices(server / "data/eval.jsonl")) == ([2, 3, 4], [0, 1])
        assert "Kept 3 of 6 tasks" in output and "Dropped 3 whose reward never differed" in output
        assert "2 of those kept have under 4 scored rollouts" in output
    grpo = OmegaConf.load(server / "nemo_rl.yaml").grpo
    assert (grpo.num_prompts_per_step, grpo.max_num_epochs) == (3, 100)

    output = await export(source, f"--learnable={rollouts}", "--band=0.5..0.75", "--min-plays=3")
    assert indices(server / "data/train.jsonl") == [2, 4, 5] and "Dropped 2 whose mean reward is above 0.75" in output

    before = contents(root)
    write(rollouts, [row | {"reward": 1} for row in rows for _ in range(4)])
    assert "no task is left to train on" in await export(source, f"--learnable={rollouts}", status=1)
    write(rollouts, [row | {"reward": 1, "task_digest": "edited"} for row in rows])
    assert "has no scored rollout of a task to train on" in await export(source, f"--learnable={rollouts}", status=1)
    assert contents(root) == before


async def test_thousands_of_tasks_are_mixed_by_weight_and_sifted_bundle_by_bundle(stack, export, root):
    source_in(root / "own", "large", train=3000, eval=5)
    source_in(root / "own", "small", train=10, test=2)
    config = root / "own/My Mix.TOML"
    config.write_bytes(
        b'\xef\xbb\xbflisten = "0.0.0.0:1"\r\ntotal-capacity = 9\r\nreplay = true\r\n'
        b'[bundles.large]\r\nsource = "large.py"\r\nWeight = 3\r\n[bundles."sm all"]\r\nsource = "small.py"\r\n'
    )
    output = await export(config, "--capacity=5")
    server = root / "resources_servers/My_Mix"

    def shares(role):
        rows = read_rows(server / f"data/{role}.jsonl")
        return Counter(row["agent_ref"]["name"].removesuffix("_simple_agent") for row in rows)

    assert shares("train") == {"My_Mix_large": 3000, "My_Mix_sm_all": 1000}
    assert shares("validation") == {"My_Mix_large": 5, "My_Mix_sm_all": 2}
    assert "large has 3000 of the training rows (75%)" in output and "without listen" in output
    assert OmegaConf.load(server / "nemo_rl.yaml").data.train.data_path == str(server / "data/train.jsonl")
    assert tomllib.loads((server / "broker.toml").read_text()) == {
        "total_capacity": 9,
        "bundles": {
            name: {"source": f"./../../own/{name.replace(' ', '')}.py", "replay": True, "capacity": 5}
            for name in ("large", "sm all")
        },
    }

    rows = read_rows(server / "data/bundles/large/train.jsonl")
    played = [row | {"reward": again * (row["index"] < 30)} for row in rows for again in range(4)]
    await export(config, f"--learnable={write(stack.folder / 'rollouts.jsonl', played)}")
    assert shares("train") == {"My_Mix_large": 30, "My_Mix_sm_all": 10}


async def test_with_a_shared_broker_each_server_dials_it(stack, export, root):
    for name in "ab":
        source_in(stack.folder / "own", name, train=2)
    config = stack.folder / "own/mix.toml"
    config.write_text('[bundles.one]\nsource = "a.py"\n[bundles.two]\nsource = "b.py"\nweight = 0.5')
    broker = await stack.broker(f"--config={config}", source=None)
    await export(config, f"--broker={broker.address}")
    server = root / "resources_servers/mix"
    loaded = OmegaConf.load(server / "configs/mix.yaml")
    blocks = [loaded[f"mix_{name}_resources_server"].resources_servers.mix for name in ("one", "two")]
    assert [(each.broker, each.bundle) for each in blocks] == [(broker.address, "one"), (broker.address, "two")]
    assert len(read_rows(server / "data/train.jsonl")) == 6 and not (server / "broker.toml").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[bundles.a]\nsource = "python:m:A"\nweight = 0', r"bundles\.a\.weight is 0"),
        ('[bundles."a b"]\nsource = "python:m:A"\n[bundles.a_b]\nsource = "python:m:A"', '2 bundles would be "a_b"'),
        ('ray = "auto"\n[bundles.a]\nsource = "python:m:A"', "export with --broker"),
        ("", "nothing to serve"),
    ],
)
def test_a_config_that_cannot_be_one_run_is_refused(tmp_path, text, cause):
    (tmp_path / "mix.toml").write_text(text)
    with pytest.raises(BrokerError, match=cause):
        read_request(str(tmp_path / "mix.toml"), ExportOptions())


def test_a_band_is_read_or_refused():
    assert [band_in(each) for each in ("0.2..0.8", " -1 .. -0.5", "..0")] == [
        (0.2, 0.8),
        (-1, -0.5),
        (-float("inf"), 0),
    ]
    for text in ("0.2", "0.2-0.8", "0.8..0.2", "0...5", "nan..1", "0,2..0,8"):
        with pytest.raises(ValueError, match=r"LOW\.\.HIGH"):
            band_in(text)
    with pytest.raises(BrokerError, match="Name those with --learnable"):
        read_request("python:m:A", ExportOptions(band="0..1"))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 200), st.floats(0.2, 5)), min_size=1, max_size=4))
def test_every_task_is_in_a_mix_and_any_start_of_it_has_the_shares(bundles):
    tasks, weights = zip(*bundles, strict=True)
    rows = rows_for_each(tasks, weights)
    assert all(count <= mixed and bool(count) == bool(mixed) for count, mixed in zip(tasks, rows, strict=True))
    whole = sum(weight for count, weight in bundles if count)
    seen = Counter()
    for bundle, number in interleaved(rows):
        assert number == seen[bundle]
        seen[bundle] += 1
        assert abs(seen[bundle] - seen.total() * weights[bundle] / whole) <= len(bundles)
    assert seen.total() == sum(rows)


def test_with_no_weights_each_task_is_one_row_and_too_many_rows_are_refused():
    assert rows_for_each([10, 5000], [None, None]) == [10, 5000]
    with pytest.raises(BrokerError, match="take 5,005,000 rows"):
        rows_for_each([10, 5000], [1000, None])


@pytest.mark.parametrize(
    ("verdict", "components"),
    [
        (Verdict(0.5), [0, 0, 0.5]),
        (Verdict(3, {"a": 1, "b": 2}), [1, 2, 0]),
        (Verdict(7, {"b": 1, "rest": 2, "unforeseen": 4}), [0, 1, 6]),
    ],
)
def test_every_reply_of_a_mix_has_the_same_components_which_add_up(verdict, components):
    names = ["a", "b", "rest"]
    assert with_components(verdict, names).components == dict(zip(names, components, strict=True))
