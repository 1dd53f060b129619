"""`gym-facade export`, against real brokers. Gym runs what it writes in tests/ecosystem."""

import json
import os
import shutil
import tomllib
from importlib.metadata import version

import pytest
from omegaconf import OmegaConf

from broker.episodes import BrokerError, Catalog, Output, Task, Tool, Verdict
from broker.sources import Episode, Source
from broker.sources.spec import SourceSpec
from examples.ports import free_port
from examples.real_gym import read_rows
from gym_facade.export.folder import write_folders
from gym_facade.export.gym_config import Server, gym_config
from gym_facade.export.gym_version import Gym
from gym_facade.export.names import Names
from gym_facade.export.options import server_name
from gym_facade.export.project import package_url, project_files, recorded_url
from gym_facade.export.source import block_keys
from gym_facade.export.toolsets import MAX_TURNS
from tests import bundles, counting
from tests.upstreams import ROOT

SHAPED = f"python:{__name__}:Shaped"


class Shaped(Source):
    """Its catalog is in the variable SHAPE. A toolset lists its tools by turn, as in "a,b|c"."""

    async def open(self):
        shape = json.loads(os.environ["SHAPE"])
        return Catalog([Task(**task) for task in shape], whole_rows=not shape)

    async def start(self, task):
        note(f"start {task.toolset}")
        return Turns(task.toolset)


class Turns(Episode):
    def __init__(self, toolset):
        self.turns, self.endless = toolset.split("|"), toolset == "endless"

    @property
    def tools(self):
        return [Tool(name) for name in (*self.turns[0].split(","), "end_turn")]

    async def call(self, tool, arguments):
        note(tool)
        last = len(self.turns) == 1
        self.turns = self.turns[1:] or self.turns
        return Output("next", done=last and not self.endless)

    async def score(self, answer):
        note("score")
        return Verdict(1.0)

    async def close(self):
        note("close")


def note(line):
    with open(os.path.join(os.environ["COUNTING_DIR"], "events"), "a") as events:
        print(line, file=events)


def shape(*tasks):
    return {"SHAPE": json.dumps([{"split": "all", "index": index} | task for index, task in enumerate(tasks)])}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tool_names(row):
    return [tool["name"] for tool in row["responses_create_params"]["tools"]]


def block(folder):
    loaded = OmegaConf.load(folder / "configs" / f"{folder.name}.yaml")
    return OmegaConf.to_container(
        loaded[f"{folder.name}_resources_server"].resources_servers[folder.name], resolve=True
    )


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def export(stack, root):
    async def run(source, *arguments, status=0, **options):
        code, output = await stack.run("gym-facade", "export", source, root, *arguments, **options)
        assert code == status, output
        return output

    return run


@pytest.fixture
def refusal(export, root):
    async def run(*arguments, **options):
        before = contents(root)
        output = await export(*arguments, status=1, **options)
        assert output.startswith("error: ") and output.count("\n") == 1, output
        assert contents(root) == before
        return output

    return run


async def test_a_bundles_rows_hold_the_prompt_and_every_turns_tools(export, root):
    bundle = bundles.second_turn_tool(root / "bundles" / "counter")
    for task, limit in (("to-2", 4), ("to-3", 10)):
        path = bundle / f"tasks/{task}.json"
        text = path.read_text().replace('"id": "first",', f'"id": "first", "max_turns": {limit},')
        path.write_text(text.replace('"id": "second",', '"id": "second", "max_turns": 3,'))
    output = await export(bundle, "--capacity=3", "--sandbox=local")

    folder = root / "resources_servers/counter"
    assert sorted(contents(folder)) == [
        "app.py",
        "broker-requirements.txt",
        "configs/counter.yaml",
        "configs/counter_typed.yaml",
        "data/all.jsonl",
        "data/hard.jsonl",
        "data/train.jsonl",
        "data/typed/all.jsonl",
        "data/typed/hard.jsonl",
        "data/typed/train.jsonl",
        "export.json",
        "nemo_rl.yaml",
        "pyproject.toml",
    ]
    (row,), (typed,) = read_rows(folder / "data/hard.jsonl"), read_rows(folder / "data/typed/hard.jsonl")
    assert tool_names(row) == ["add", "picture", "complain", "die", "end_turn", "double"]
    params = row.pop("responses_create_params")
    assert params["input"] == [{"role": "system", "content": "You count."}, {"role": "user", "content": "Count to 3."}]
    assert row.pop("agent_ref") == {"type": "responses_api_agents", "name": "counter_simple_agent"}
    assert row == {"split": "hard", "index": 0, "task_id": "to-3", "task_digest": "t-fb7843af22b6740a"}
    assert typed["task_input"] == {"responses_create_params": params, "task_data": row}
    assert (folder / block(folder)["source"]).resolve() == bundle
    assert block(folder)["serve"] == {"capacity": 3, "sandbox": "local"}
    assert "agentenv" not in (folder / "pyproject.toml").read_text()
    assert (folder / block(folder)["broker_requirements"]).read_text().splitlines()[1:] == [
        f"episode-broker[agentenv] @ {ROOT.as_uri()}",
        f"agentenv-framework=={version('agentenv-framework')}",
    ]

    assert [row["task_id"] for row in read_rows(folder / "data/train.jsonl")] == ["to-2", "to-3"]
    assert f"--config {folder / 'nemo_rl.yaml'}" in output
    assert "at most 13 times" in output
    assert "max_steps: 13\n" in (folder / "configs/counter.yaml").read_text()


async def test_one_task_of_each_toolset_is_played_to_its_last_turn_unscored(stack, export, root):
    known, unknown = {"toolset": "a|b|c", "turns": 3}, {"toolset": "d|e"}
    await export(SHAPED, env=shape(known, known, unknown, {"toolset": "endless"}))

    rows = read_rows(root / "resources_servers/Shaped/data/all.jsonl")
    assert ["".join(tool_names(row)).replace("end_turn", "") for row in rows] == ["abc", "abc", "de", "endless"]
    assert (len(stack.events("start")), len(stack.events("close")), stack.events("score")) == (3, 3, [])
    assert len(stack.events("end_turn")) == 2 + 2 + MAX_TURNS - 1


async def test_play_all_plays_each_task_of_a_toolset(stack, export):
    await export(SHAPED, "--play-all", env=shape({"toolset": "a"}, {"toolset": "a"}))
    assert (len(stack.events("start")), len(stack.events("close"))) == (2, 2)


async def test_a_second_export_gives_the_same_bytes_and_never_loses_an_edit_silently(stack, export, refusal, root):
    broker = f"--broker={(await stack.broker()).address}"
    await export("Counting", broker)
    first = contents(root)
    shutil.rmtree(root)
    await export(counting.SOURCE, broker)
    assert contents(root) == first

    edited = root / "resources_servers/Counting/data/eval.jsonl"
    edited.write_text("mine")
    assert "data/eval.jsonl. Pass --force" in await refusal("Counting", broker, "--mcp")
    await export("Counting", broker, "--force")
    assert contents(root) == first
    assert 'no bundle "ledger". It has: Counting' in await refusal("ledger", broker)


async def test_an_export_for_an_older_gym_replaces_the_first_releases_folder_without_force(stack, export, root):
    folder = shutil.copytree(ROOT / "tests/gym_facade/fixtures/export-1", root / "resources_servers/released")
    broker = f"--broker={(await stack.broker()).address}"
    limits = ["--max-steps=7", "--max-tries=2"]
    output = await export("Counting", broker, "--name=released", "--gym=0.5.1", *limits, "--replicas=3")

    assert not [name for name in contents(folder) if "typed" in name]
    assert "typed" not in output and "cannot reach" in output
    config = OmegaConf.load(folder / "configs/released.yaml")
    assert "released_environment_server" not in config
    agent = config.released_simple_agent.responses_api_agents.released_retry
    assert (agent.max_steps, agent.max_tries) == (7, 2)
    assert sorted(os.listdir(root)) == ["resources_servers", "responses_api_agents"]
    assert OmegaConf.load(folder / "nemo_rl.yaml").env.nemo_gym.shards[0].replicas == 3
    assert [row["index"] for row in read_rows(folder / "data/train.jsonl")] == list(range(4, counting.TASKS))


def test_an_edit_in_one_folder_keeps_every_folder_from_being_written(tmp_path):
    (tmp_path / "agent").mkdir()
    (tmp_path / "agent/app.py").write_text("mine")
    with pytest.raises(BrokerError, match="agent would overwrite edits"):
        write_folders({tmp_path / name: {"app.py": "ours"} for name in ("server", "agent")}, force=False)
    assert contents(tmp_path) == {"agent/app.py": b"mine"}


async def test_a_token_is_used_and_never_written(stack, export, root):
    token = stack.folder / "token"
    token.write_text("a-secret-that-stays-here")
    broker = await stack.broker(f"--token-file={token}")
    await export("Counting", f"--broker={broker.address}", f"--token-file={token}", "--name=filed", "--job=j", "--mcp")
    await export("Counting", f"--broker={broker.address}", env={"EPISODE_BROKER_TOKEN": token.read_text()})

    assert not [name for name, content in contents(root).items() if token.read_bytes() in content]
    expected = {"broker": broker.address, "token_file": str(token), "bundle": "Counting", "job": "j", "mcp": True}
    assert block(root / "resources_servers/filed") == {"entrypoint": "app.py", "domain": "agent"} | expected


async def test_a_broker_that_is_not_up_yet_needs_a_source_that_can_be_read_here(export, refusal, root):
    address = f"127.0.0.1:{free_port()}"
    assert f"no broker answers at {address}" in await refusal("Counting", f"--broker={address}")
    assert "so the source is read here" in await export(counting.SOURCE, f"--broker={address}")
    assert block(root / "resources_servers/Counting")["broker"] == address


async def test_a_source_of_whole_rows_gets_a_server_and_no_rows(export, root):
    assert "there are no rows" in await export(SHAPED, env=shape())
    assert sorted(os.listdir(root / "resources_servers/Shaped")) == [
        "app.py",
        "broker-requirements.txt",
        "configs",
        "export.json",
        "nemo_rl.yaml",
        "pyproject.toml",
    ]


@pytest.mark.parametrize("tool", ["verify", "why?"])
async def test_a_tool_that_gym_cannot_call_is_refused_by_name(export, root, tool):
    output = await export(SHAPED, env=shape({"toolset": f"fine|{tool}"}), status=1)
    assert output.splitlines()[-1].startswith(f'error: cannot find the tools of task all[0]: the tool "{tool}"')
    assert contents(root) == {}


async def test_bad_input_is_one_line_and_writes_nothing(refusal):
    assert "there is no folder" in await refusal("./missing")
    assert "--name is '../up'" in await refusal(counting.SOURCE, "--name=../up")
    assert "--name" in await refusal(f"named={counting.SOURCE}")
    assert "one of 0.4, 0.5, 0.6, 0.7" in await refusal(counting.SOURCE, "--gym=0.3")
    assert "pass --broker" in await refusal(counting.SOURCE, "--replicas=2")


async def test_a_task_that_cannot_be_deployed_is_named_with_the_cause(stack, export, root):
    stack.switch("fail-deploy")
    error = (await export(counting.SOURCE, status=1)).splitlines()[-1]
    assert 'task "count-0"' in error and "no image" in error and not root.exists()


async def test_odd_splits_and_prompts_stay_text_inside_the_folder(export, root):
    splits, prompt = ["../../../up", "${oc.env:HOME}", "..", "\x1b[2J a\nb"], "${x}\u2028\n"
    output = await export(
        SHAPED, env=shape(*({"split": s, "index": 0, "prompt": prompt, "toolset": "a"} for s in splits))
    )

    folder = root / "resources_servers/Shaped"
    rows = [read_rows(path)[0] for path in folder.glob("data/*.jsonl") if path.stem != "train"]
    assert sorted(row["split"] for row in rows) == sorted(splits)
    assert {row["responses_create_params"]["input"][0]["content"] for row in rows} == {prompt}
    assert all(name.startswith("resources_servers/Shaped/data/") for name in contents(root) if name.endswith(".jsonl"))
    assert "${" not in (folder / "configs/Shaped.yaml").read_text() and "\x1b" not in output


@pytest.mark.parametrize("text", ["1e3", "no", "a: b\n# c", "é\\", "$HOME {x}"])
def test_a_setting_reaches_gym_as_the_text_that_it_was(text, root):
    loaded = OmegaConf.create(gym_config([Server(Names("on"), {"job": text}, {}, 1)], Gym("0.7", root), 1))
    assert loaded["on_resources_server"].resources_servers["on"].job == text


@pytest.mark.parametrize("text", ["${oc.env:HOME}", "???"])
def test_a_setting_that_gym_would_interpolate_is_refused(text, root):
    with pytest.raises(BrokerError, match="would not read"):
        gym_config([Server(Names("s"), {"serve": {"reward": text}}, {}, 1)], Gym("0.7", root), 1)


@pytest.mark.parametrize(
    "url", ["http://u:p@127.0.0.1", "gym+http://127.0.0.1:1,http://t@localhost", "https://localhost?k=1"]
)
def test_a_source_with_a_secret_in_its_url_is_refused(url, root):
    with pytest.raises(BrokerError, match="export with --broker"):
        block_keys(SourceSpec(url), root, root)


def test_default_names_are_ones_that_gym_accepts():
    assert [server_name(name) for name in ("a b/..", "127_0_0_1_80", "é")] == ["a_b_", "env_127_0_0_1_80", "env__"]
    with pytest.raises(BrokerError, match="too long"):
        Names("s").rows("é" * 100)


def test_files_that_an_export_no_longer_has_go_unless_they_were_edited(tmp_path):
    write_folders({tmp_path: {"kept": "1", "stale": "1", "edited": "1"}}, force=False)
    (tmp_path / "edited").write_text("mine")
    write_folders({tmp_path: {"kept": "2"}}, force=False)
    assert {name: text for name, text in contents(tmp_path).items() if name != "export.json"} == {
        "kept": b"2",
        "edited": b"mine",
    }


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("app.py", "another server's", "overwrite edits in app.py"),
        ("export.json", '{"format": 2}', "has format 2"),
        ("export.json", "{", "not an export's manifest"),
        ("export.json", '{"format": 1, "files": {"../outside": ""}}', "not an export's manifest"),
    ],
)
def test_a_folder_that_is_not_ours_is_left_as_it_is_unless_forced(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(BrokerError, match=cause):
        write_folders({tmp_path: {"a": "", "app.py": "ours"}}, force=False)
    assert contents(tmp_path) == {name: text.encode()}
    write_folders({tmp_path: {"app.py": "ours"}}, force=True)
    assert (tmp_path / "app.py").read_text() == "ours"


def test_a_root_that_is_a_file_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BrokerError, match=r"Not a directory\. Choose another ROOT"):
        write_folders({tmp_path / "file" / "server": {"app.py": ""}}, force=False)


GIT = {"vcs_info": {"vcs": "git", "commit_id": "abc", "requested_revision": "main"}}


@pytest.mark.parametrize(
    ("record", "url"),
    [
        ({"url": "file:///a%20b/${c}", "dir_info": {"editable": True}}, "file:///a%20b/%24%7Bc%7D"),
        ({"url": "https://u:p@git.example/e.whl?signature=s", "archive_info": {}}, "https://git.example/e.whl"),
        ({"url": "https://token@git.example/e.git", **GIT}, "git+https://git.example/e.git@abc"),
        (
            {"url": "ssh://git:p@git.example/e", "subdirectory": "s", **GIT},
            "git+ssh://git@git.example/e@abc#subdirectory=s",
        ),
    ],
)
def test_the_package_is_installed_from_where_it_came_without_credentials(root, record, url):
    files = project_files("s", "module", Gym("0.7", root), recorded_url(json.dumps(record)))
    project = tomllib.loads(files["pyproject.toml"])
    assert project["project"]["dependencies"] == ["nemo-gym", f"episode-broker @ {url}"]


def test_a_package_of_unknown_origin_is_never_installed_by_its_bare_name(tmp_path):
    with pytest.raises(BrokerError, match="Pass --package"):
        recorded_url(None)
    with pytest.raises(BrokerError, match="does not exist"):
        package_url("episode-broker")
    assert package_url(str(tmp_path)) == tmp_path.as_uri()
