import pytest

from broker.cli.main import build_parser
from broker.episodes import BrokerError
from broker.settings import read_settings

CLEAN = """capacity = 4
idle-timeout = 30
log-level = "debug"

[bundles.Main]
source = "python:a:b"

[bundles.other]
source = "python:c:d"
capacity = 2
replay = true

[jobs.Train]
weight = 3
"""


@pytest.fixture
def read(tmp_path):
    def read(config, *flags):
        (tmp_path / "broker.toml").write_bytes(config if isinstance(config, bytes) else config.encode())
        return read_settings(build_parser().parse_args(["serve", f"--config={tmp_path / 'broker.toml'}", *flags]))

    return read


def test_a_bundle_takes_the_brokers_settings_unless_it_has_its_own(read):
    settings = read(CLEAN, "third=python:e:f")
    found = {name: (table.capacity, table.idle_timeout, table.replay) for name, table in settings.bundles.items()}
    assert found == {"Main": (4, 30, False), "other": (2, 30, True), "third": (4, 30, False)}
    assert settings.options.jobs["Train"].weight == 3


def test_a_flag_beats_a_variable_which_beats_the_file(read, monkeypatch):
    monkeypatch.setenv("EPISODE_BROKER_CAPACITY", "5")
    monkeypatch.setenv("EPISODE_BROKER_JOURNAL", "False")
    assert (read(CLEAN).options.capacity, read(CLEAN).options.journal) == (5, False)
    assert read(CLEAN, "--capacity=6").options.capacity == 6


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("capacity", "CAPACITY").replace("bundles", "Bundles").replace("debug", "DEBUG"),
        CLEAN.replace("idle-timeout = 30", 'idle_timeout = "30"'),
    ],
)
def test_a_config_as_people_save_it_reads_like_a_clean_one(read, saved):
    assert read(saved) == read(CLEAN)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("Capacity = 9\n" + CLEAN, "set twice"),
        ("capasity = 9\n" + CLEAN, 'Did you mean "capacity"'),
        (CLEAN + "wieght = 1", r'\[jobs.Train\]: "wieght"'),
        (CLEAN.replace("= 30", '= "30s"'), "idle-timeout is '30s'"),
        (CLEAN.replace("= 4", "= true"), "capacity is True, but it must be a number"),
        (CLEAN.replace("weight = 3", "weight = 0"), "jobs.Train.weight is 0"),
        (CLEAN + "[bundles.empty]", "bundles.empty.source is missing"),
        ("a = " + "[" * 100_000, "not valid TOML"),
        ("#" * (2 << 20), "over the limit"),
    ],
    ids=range(10),
)
def test_a_config_that_is_wrong_or_ambiguous_is_refused_by_cause(read, saved, cause):
    with pytest.raises(BrokerError, match=cause):
        read(saved)


def test_paths_in_a_config_are_found_from_its_folder(read, tmp_path):
    (tmp_path / "mine").mkdir()
    settings = read('state-dir = "state"\n[bundles.a]\nsource = "mine"\n')
    assert (settings.options.state_dir, settings.bundles["a"].source) == (tmp_path / "state", str(tmp_path / "mine"))


def test_an_equals_sign_in_a_url_does_not_name_the_bundle(read):
    assert read("", "http://host:1/?key=value").bundles["host_1"].source == "http://host:1/?key=value"


def test_a_local_agentenv_bundle_has_two_workers_unless_it_is_told_otherwise(read):
    flags = [[], ["--workers=1"], ["--ray=auto"]]
    assert [read("", "installed", *more).bundles["installed"].workers for more in flags] == [2, 1, 1]
    assert read(CLEAN).bundles["Main"].workers == 1


@pytest.mark.parametrize(
    ("flag", "fix"),
    [
        ("--no-journal", "Drop --no-journal"),
        ("--listen=127.0.0.1:0", "Give one in --listen"),
        ("--ray=auto", "Add --replay"),
    ],
)
def test_a_hand_over_that_would_lose_episodes_is_refused(read, flag, fix):
    assert read(CLEAN, "--hand-over").options.hand_over
    with pytest.raises(BrokerError, match=fix):
        read(CLEAN, "--hand-over", flag)
