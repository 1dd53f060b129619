"""Harbor's folders are read as Harbor's own package reads them, and one that is wrong is refused by file and field."""

import dataclasses
import logging

import pytest

from broker.cli.main import build_parser
from broker.episodes import BrokerError
from broker.settings.reading import read_settings
from broker.sources.harbor.listing import read_splits
from broker.sources.harbor.task import read_task
from broker.sources.spec import SourceSpec
from tests.sources.harbor.tasks import EXAMPLE, write_task
from tests.stack import ROOT

EVERYTHING = """
multi_step_reward_strategy = "final"
unknown = 1
[agent]
timeout_sec = 70
user = "app"
network_mode = "no-network"
[verifier]
timeout_sec = 80
user = 0
env = {A = "task", B = "${NOT_SET:-b}"}
[environment]
docker_image = "debian:12"
build_timeout_sec = 90
memory_mb = 100
storage_mb = 200
workdir = "/w"
cpus = 2
gpus = 0
env = {HOME_HERE = "${HOME}", AS_IT_IS = "a ${HOME}"}
healthcheck = {command = "true"}
"""
STEPS = """
[[steps]]
name = "one"
min_reward = 1
agent = {timeout_sec = 5, user = 7}
verifier = {timeout_sec = 6, network_mode = "no-network", env = {A = "step"}}
healthcheck = {command = "false", retries = 9, start_period_sec = 1}
[[steps]]
name = "two"
min_reward = {a = 0.5}
"""
IN_STEPS = {
    "steps/one/instruction.md": "<!-- a CANARY -->\n# harbor-canary 1\n\n  \n  First.\n# canary\n",
    "steps/two/instruction.md": "\nSecond.\r\nLine.",
    "steps/two/tests/test.sh": "",
}


def as_we_read(folder):
    task = read_task(folder)
    environment = task.config.environment
    whole = (
        environment.docker_image,
        environment.build_timeout_sec,
        environment.memory_mb or environment.memory,
        environment.storage_mb or environment.storage,
        environment.workdir,
        environment.healthcheck and environment.healthcheck.model_dump(),
        task.variables,
        task.config.multi_step_reward_strategy,
    )
    return whole, [
        (
            (step.instruction, step.min_scores, step.healthcheck and step.healthcheck.model_dump()),
            (step.user, step.timeout, step.network),
            (step.tests_user, step.tests_timeout, step.tests_network, step.tests_variables),
        )
        for step in task.steps
    ]


def as_harbor_reads(folder):
    from harbor.models.task.task import Task
    from harbor.models.task.verifier_mode import VerifierEnvironmentMode
    from harbor.models.trial import config as trial
    from harbor.trial.network_policy import resolve_trial_network_plan
    from harbor.utils.env import resolve_env_vars

    task = Task(folder)
    config, environment = task.config, task.config.environment

    def inherited(step, table, key):
        given = [getattr(getattr(each, table), key) for each in (step, config) if each]
        return next((value for value in given if value is not None), None)

    def user(step, table):
        found = inherited(step, table, "user")
        return found if found is None else str(found)

    def described(step):
        defaults = trial.AgentConfig(), trial.EnvironmentConfig(), trial.VerifierConfig()
        plan = resolve_trial_network_plan(config, *defaults, step, verifier_mode=VerifierEnvironmentMode.SHARED)
        least = step and step.min_reward
        variables = resolve_env_vars(config.verifier.env | (step.verifier.env if step else {}))
        return (
            (
                task.step_instruction(step.name) if step else task.instruction,
                {"reward": least} if isinstance(least, float) else least or {},
                step and step.healthcheck and step.healthcheck.model_dump(),
            ),
            (user(step, "agent"), inherited(step, "agent", "timeout_sec"), plan.agent_phase.network_mode),
            (
                user(step, "verifier"),
                inherited(step, "verifier", "timeout_sec"),
                plan.verifier_phase.network_mode,
                variables,
            ),
        )

    whole = (
        environment.docker_image,
        environment.build_timeout_sec,
        environment.memory_mb,
        environment.storage_mb,
        environment.workdir,
        environment.healthcheck and environment.healthcheck.model_dump(),
        resolve_env_vars(environment.env),
        config.multi_step_reward_strategy or "mean",
    )
    return whole, [described(step) for step in config.steps or [None]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_task_reads_as_in_harbors_own_package(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / ".tools/harbor")
    configs = [
        "",
        EVERYTHING,
        STEPS,
        EVERYTHING + STEPS,
        'version = "1.0"\nenvironment = {memory = "1.5g", storage = "2048K", allow_internet = false}',
        'environment = {memory = 4, allow_internet = false, network_mode = "public", os = "Linux"}',
    ]
    written = [write_task(tmp_path / str(number), toml, IN_STEPS) for number, toml in enumerate(configs)]
    for folder in [*written, *EXAMPLE.glob("*/*/")]:
        assert as_we_read(folder) == as_harbor_reads(folder), folder


def test_a_task_that_was_saved_on_windows_reads_the_same(tmp_path):
    def on_windows(text):
        return "\ufeff" + text.replace("\n", "\r\n")

    instruction = "# canary\n\nTwo\nlines.\n"
    clean = as_we_read(write_task(tmp_path, EVERYTHING, {"instruction.md": instruction}))
    shouted = on_windows(EVERYTHING.replace("no-network", "No-Network"))
    assert as_we_read(write_task(tmp_path, shouted, {"instruction.md": on_windows(instruction)})) == clean


def names_by_split(root):
    return {split: [task.name for task in tasks] for split, tasks in read_splits(root).items()}


def test_subfolders_are_splits_and_one_task_is_a_source_too(tmp_path):
    for path in ("top", "train/b", "train/deep/a", "eval/c", ".git/hidden", "train/b/environment/inner"):
        write_task(tmp_path / path)
    (tmp_path / "eval/top").symlink_to(tmp_path / "top")
    (tmp_path / "train/ring").symlink_to(tmp_path)
    (tmp_path / "README.md").touch()

    assert names_by_split(tmp_path) == {"all": ["c", "top", "b", "a"], "eval": ["c", "top"], "train": ["b", "a"]}
    assert names_by_split(tmp_path / "top") == {"all": ["top"]}


@pytest.mark.parametrize(
    ("toml", "file", "lack"),
    [
        ("", "environment/docker-compose.yaml", "Docker Compose"),
        ("environment.gpus = 1", "", "a GPU or TPU"),
        ("environment.os = 'windows'", "", "Windows"),
        ("environment.network_mode = 'allowlist'", "", "an allowlist of hosts"),
        ("verifier.network_mode = 'allowlist'", "", "an allowlist of hosts"),
        ("environment.mcp_servers = [{name = 'a', url = 'http://a'}]", "", "MCP servers"),
        ("environment.skills_dir = '/skills'", "", "skills"),
        ("", "trajectory.json", "an earlier conversation"),
        ("verifier.environment = {}", "", "a separate environment for the tests"),
        ("verifier.env = {KEY = '${NOT_SET}'}", "", "the variable NOT_SET"),
        ("environment.env = {KEY = '${EPISODE_BROKER_TOKEN}'}", "", "the variable EPISODE_BROKER_TOKEN"),
        (STEPS + "agent.network_mode = 'no-network'", "", "a network that changes between steps"),
    ],
)
def test_tasks_that_need_what_we_lack_are_left_out_by_name(tmp_path, caplog, monkeypatch, toml, file, lack):
    monkeypatch.setenv("EPISODE_BROKER_TOKEN", "secret")
    for name in ("a", "b"):
        write_task(tmp_path / name, toml, IN_STEPS | ({file: ""} if file else {}))
    with pytest.raises(BrokerError, match=f"no task can be played here. Left out 2 tasks in need of {lack}: a, b"):
        read_splits(tmp_path)

    write_task(tmp_path / "fit")
    with caplog.at_level(logging.WARNING):
        assert names_by_split(tmp_path) == {"all": ["fit"]}
    assert caplog.messages == [f"left out 2 tasks in need of {lack}: a, b"]


@pytest.mark.parametrize(
    ("toml", "files", "refusal"),
    [
        ("[agent", {}, "task.toml is not valid TOML"),
        ("environment.memory_mb = 'lots'", {}, "task.toml: environment.memory_mb is 'lots', but"),
        ("environment.memory = '2 gigs'", {}, "environment.memory is '2 gigs', but it must be a size such as 2G"),
        ("verifier.timeout_sec = 0", {}, "verifier.timeout_sec is 0, but it must be greater than 0"),
        ("verifier.timeout_sec = nan", {}, "verifier.timeout_sec is nan"),
        ("environment.network_mode = 'off'", {}, "environment.network_mode is 'off', but it must be 'public'"),
        ("environment.healthcheck = {}", {}, "environment.healthcheck.command is missing"),
        ('environment.env = {A = "\\u0000"}', {}, "environment.env.A is '\\x00', but it must not hold a NUL"),
        ("[[steps]]\nname = '../other'", {}, "steps.0.name is '../other', but it must be the name of a folder"),
        ("[[steps]]\nname = 'a'\n[[steps]]\nname = 'a'", {}, "task.toml: two of its steps have one name"),
        ("[[steps]]\nname = 'a'", {}, "steps/a/instruction.md: No such file"),
        (None, {}, "task.toml: No such file"),
        ("", {"instruction.md": "# canary\n"}, "instruction.md is empty"),
        ("", {"tests/test.sh": None}, "tests/test.sh is missing"),
        ("", {"environment/Dockerfile": None}, "environment/Dockerfile is missing. Add one, or name a docker_image"),
    ],
)
def test_a_malformed_task_is_refused_by_file_and_field(tmp_path, toml, files, refusal):
    write_task(tmp_path / "fit")
    write_task(tmp_path / "wrong", toml, files)
    with pytest.raises(BrokerError) as refused:
        read_splits(tmp_path)
    assert refusal in str(refused.value) and str(tmp_path / "wrong") in str(refused.value)


def served(*arguments):
    return read_settings(build_parser().parse_args(["serve", *arguments])).bundles


def test_the_source_is_named_after_its_folder_and_takes_the_containers_settings(monkeypatch):
    monkeypatch.chdir(EXAMPLE.parent)
    table = served("Harbor:terminal/", "--sandbox=container", "--sandbox-memory=9", "--command-timeout=9")["terminal"]
    assert (table.source, table.spec.folder) == (f"harbor:{EXAMPLE}", EXAMPLE)
    assert {table.spec.at(place).source for place in ("/copy", "harbor:/copy")} == {"harbor:/copy"}
    assert dataclasses.replace(table.spec, snapshot=str(ROOT)).folder == ROOT
    assert SourceSpec("a").at("b").source == "b"


@pytest.mark.parametrize(
    ("arguments", "refusal"),
    [
        (["a=harbor:"], "names no folder"),
        (["harbor:/not/there"], "names no folder"),
        ([f"harbor:{EXAMPLE}", "--sandbox=fork"], "sandbox would have no effect"),
        (["http://localhost:1", "--command-timeout=9"], "command-timeout would have no effect"),
        ([str(EXAMPLE)], "holds Harbor's tasks. Write it as harbor:"),
    ],
)
def test_a_slip_on_the_command_line_is_refused(arguments, refusal):
    with pytest.raises(BrokerError, match=refusal):
        served(*arguments)
