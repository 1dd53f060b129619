"""What an export decides without a broker: the Gym, the rows to train on, the limit on steps and NeMo RL's config."""

import json
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from broker.episodes import DEFAULT_MAX_STEPS, BrokerError, Catalog, Task
from broker.sources.max_steps import bundles_max_steps
from gym_facade.export.gym_config import flows
from gym_facade.export.gym_version import check_version, choose_gym
from gym_facade.export.names import Names
from gym_facade.export.nemo_rl_config import nemo_rl_config
from gym_facade.export.next_steps import next_steps
from gym_facade.export.splits import Data, Splits


def checkout(root, minor, *environment_servers):
    (root / "nemo_gym").mkdir()
    (root / "pyproject.toml").write_text('[project]\nname = "nemo-gym"\n')
    (root / "nemo_gym/package_info.py").write_text(f'MAJOR = 0\r\nMINOR = {minor}\r\nPRE_RELEASE = "rc0"\r\n')
    for name in environment_servers:
        (root / "environment_servers" / name).mkdir(parents=True)
    return root


def splits_of(**names):
    """Each split is given as its tasks' ids."""
    tasks = [Task(split, index, str(name)) for split, ids in names.items() for index, name in enumerate(ids)]
    return Splits(Catalog(tasks))


def data_of(splits):
    return {role: Data(split, splits.count(role)) for role, split in splits.roles.items()}


def trained_on(splits):
    return [(task.split, task.index) for task in splits.tasks[splits.roles["train"]]]


def nemo_rl(splits, replicas=None):
    return OmegaConf.create(nemo_rl_config(Names("s"), Path("/a: b"), data_of(splits), replicas))


@pytest.mark.parametrize(("asked", "series"), [("", "0.7"), ("0.4", "0.4"), ("0.5.1", "0.5"), ("V0.6.0", "0.6")])
def test_a_version_is_read_as_people_write_it(tmp_path, asked, series):
    gym = choose_gym(asked, tmp_path)
    assert (gym.series, len(flows("s", gym))) == (series, 2 if series == "0.7" else 1)


@pytest.mark.parametrize("asked", ["0.3", "0.70", "5", "latest"])
def test_an_unknown_version_is_refused(asked):
    with pytest.raises(ValueError, match="one of"):
        check_version(asked)


@pytest.mark.parametrize("relays", [(), ("legacy_agent",), ("legacy_agent", "single_agent_turn")])
def test_a_release_candidate_gets_only_the_environment_servers_that_its_checkout_has(tmp_path, relays):
    gym = choose_gym("", checkout(tmp_path, 7, *relays))
    assert (gym.series, gym.in_checkout) == ("0.7", True)
    assert tuple(filter(gym.has_environment_server, ["legacy_agent", "single_agent_turn"])) == relays


def test_a_release_candidate_is_refused_outside_its_checkout(tmp_path):
    with pytest.raises(BrokerError, match="Give that as ROOT"):
        choose_gym("0.7.0rc0", tmp_path)


def test_a_checkout_is_never_exported_to_as_another_version(tmp_path):
    with pytest.raises(BrokerError, match=r"Gym 0\.5, and --gym says 0\.7"):
        choose_gym("0.7", checkout(tmp_path, 5))


def test_a_checkout_of_an_unknown_version_needs_the_flag(tmp_path):
    with pytest.raises(BrokerError, match=r"Gym 0\.10\. Pass --gym"):
        choose_gym("", checkout(tmp_path, 10))
    assert choose_gym("0.7", tmp_path).series == "0.7"


def test_a_root_that_an_older_gym_would_hand_to_a_shell_is_refused(tmp_path):
    with pytest.raises(BrokerError, match="unquoted"):
        choose_gym("0.6", tmp_path / "my gym")
    assert choose_gym("0.7", tmp_path / "my gym").series == "0.7"


def test_the_training_command_tells_nemo_rl_where_the_server_is_if_it_can_be_told(tmp_path):
    def told(version):
        return next_steps([Names("s")], [Names("s")], choose_gym(version, tmp_path), data_of(splits_of(all="ab")))

    assert f"NEMO_GYM_EXTRA_ROOTS={tmp_path} uv run" in told("0.5")
    assert "uv run" not in told("0.4") and "export into" in told("0.4")
    checkout(tmp_path, 4)
    assert "\n  uv run" in told("0.4")


def test_no_task_of_a_held_out_split_is_trained_on():
    splits = splits_of(all="abcde", Test="a", val="cd")
    assert splits.roles == {"train": "train", "validation": "val"}
    assert (trained_on(splits), splits.leaked) == ([("all", 1), ("all", 4)], 0)


def test_a_bundles_own_train_split_is_kept_and_its_overlap_is_counted():
    splits = splits_of(all="abc", Train="ab", eval="bc")
    assert "train" not in splits.tasks
    assert (trained_on(splits), splits.leaked) == ([("Train", 0), ("Train", 1)], 1)


def test_tasks_that_share_only_a_number_are_not_held_out():
    splits = Splits(Catalog([Task("easy", 0, "0", "one"), Task("easy", 1, "1", "two"), Task("test", 0, "0", "three")]))
    assert len(trained_on(splits)) == 2


def test_a_bundle_that_is_all_held_out_is_trained_on_and_said_to_leak():
    splits = splits_of(all="ab", eval="ab")
    assert (len(trained_on(splits)), splits.leaked) == (2, 2)


@pytest.mark.parametrize(("rows", "prompts"), [(1, 1), (24, 24), (65, 64), (20_000, 64)])
def test_the_rows_fill_nemo_rls_batch_for_at_least_a_hundred_steps(rows, prompts):
    grpo = nemo_rl(splits_of(all=range(rows + 8), eval=range(8))).grpo
    assert grpo.num_prompts_per_step == prompts
    assert 100 <= grpo.max_num_epochs * (rows // prompts) < 100 + rows // prompts


def test_nothing_of_the_recipes_validation_is_left_where_there_are_no_rows_for_it():
    config = nemo_rl(splits_of(all="ab"))
    assert (config.data.train.data_path, config.data.validation) == ("/a: b/data/train.jsonl", None)
    assert (config.grpo.val_period, config.grpo.val_at_start, config.checkpointing.metric_name) == (0, False, None)


def test_the_recipes_rows_are_never_trained_on_in_place_of_missing_ones():
    assert OmegaConf.is_missing(nemo_rl(splits_of()).data.train, "data_path")


def test_a_shard_takes_over_the_config_paths():
    paths = nemo_rl(splits_of(all="ab")).env.nemo_gym.config_paths
    gym = nemo_rl(splits_of(all="ab"), replicas=2).env.nemo_gym
    assert (gym.config_paths, gym.shards) == (None, [{"name": "s", "replicas": 2, "config_paths": paths}])
    assert paths[0].endswith("for_training.yaml") and paths[1] == "/a: b/configs/s.yaml"


def bundle_with(folder, *tasks):
    (folder / "tasks").mkdir()
    for name, limits in enumerate(tasks):
        steps = [{"type": "deploy_env"}, *({"type": "prompt_agent", "max_turns": limit} for limit in limits)]
        (folder / f"tasks/{name}.json").write_text(json.dumps(steps), encoding="utf-8-sig")
    return folder


@pytest.mark.parametrize(
    ("tasks", "max_steps"),
    [
        ([[None, None]], None),
        ([[5, 7], [9]], 12),
        ([[5, None]], 5 + DEFAULT_MAX_STEPS),
        ([[5], [None, None]], DEFAULT_MAX_STEPS),
        ([[5], [6], [900]], 6),  # the broker left the last one out
    ],
)
def test_max_steps_cuts_no_task_shorter_than_its_author_allowed(tmp_path, tasks, max_steps):
    assert bundles_max_steps(bundle_with(tmp_path, *tasks), {"0", "1"}) == max_steps


@pytest.mark.parametrize("limit", ["many", -1, [3]])
def test_a_max_turns_that_is_no_count_is_refused_by_file(tmp_path, limit):
    with pytest.raises(BrokerError, match=r"0\.json.*--max-steps"):
        bundles_max_steps(bundle_with(tmp_path, [limit]), {"0"})
