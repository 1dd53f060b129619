import pytest

from broker.cli.main import build_parser
from broker.episodes import BrokerError
from broker.settings.reading import read_settings
from broker.sources.versions.version import Version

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


SOURCES = {"agentenv": "installed", "openenv": "http://h:1", "gym": "gym+http://h:1", "python": "python:a:b"}
FITS = {"sandbox": {"agentenv"}, "episode-api": {"agentenv"}, "reward": {"agentenv", "openenv"}}
VALUES = {"sandbox": '"fork"', "episode-api": "true", "reward": '"a=1,b=2"'}


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("setting", FITS)
def test_a_setting_that_its_source_would_ignore_is_refused(read, setting, kind):
    line = f"{setting} = {VALUES[setting]}\n"
    table = f'[bundles.b]\nsource = "{SOURCES[kind]}"\n'
    for config in (line + table, f'[bundles.fits]\nsource = "installed"\n{table}{line}'):
        if kind in FITS[setting]:
            assert getattr(read(config).bundles["b"], setting.replace("-", "_"))
        else:
            with pytest.raises(BrokerError, match=f"^{setting} would have no effect.* needs an AgentEnv bundle"):
                read(config)


def test_a_setting_of_the_brokers_serves_only_the_bundles_that_it_fits(read):
    bundles = read('sandbox = "fork"\nreward = "sum"', *(f"{kind}={each}" for kind, each in SOURCES.items())).bundles
    found = [(table.sandbox, table.reward) for table in bundles.values()]
    assert found == [("fork", "sum"), ("", "sum"), ("", ""), ("", "")]


@pytest.mark.parametrize(
    ("flag", "needed"),
    [
        ("--replay-attempts=5", "--replay"),
        ("--replay-timeout=5", "--replay"),
        ("--ray-memory=5", "--ray=auto"),
        ("--max-workers=5", "--ray=auto"),
        ("--advertise=h:1", "--ray=auto"),
    ],
)
def test_a_setting_is_refused_without_the_one_that_it_tunes(read, flag, needed):
    assert read("", "python:a:b", flag, needed).bundles
    with pytest.raises(BrokerError, match=f"no effect, since it needs {needed.partition('=')[0]}"):
        read("", "python:a:b", flag)


@pytest.mark.parametrize(
    ("flag", "fit", "unfit"),
    [
        ("--network=None", "fork", "local"),
        ("--sandbox-memory=64", "Container", "fork"),
        ("--layer-dir=a", "container", ""),
    ],
)
def test_a_sandboxs_setting_makes_another_version_and_is_refused_for_any_other_sandbox(read, flag, fit, unfit):
    def version(*flags):
        return Version(read("", "a=installed", *flags).bundles["a"].spec).name

    assert version(f"--sandbox={fit}", flag) != version(f"--sandbox={fit}")
    with pytest.raises(BrokerError, match="no effect, since it needs --sandbox container"):
        version(f"--sandbox={unfit}", flag)
