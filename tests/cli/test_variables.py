"""Every command sees every `EPISODE_BROKER_*` variable, also those that were set for another, or by Kubernetes."""

import asyncio
import json

import pytest

from broker.cli.main import build_parser
from broker.cli.worker import WorkerOptions
from broker.client import Client, Credentials
from broker.console.options import read_options
from broker.episodes import BrokerError
from broker.settings.options import ServeOptions
from examples.ports import free_port
from gym_facade import cli as facade_cli
from gym_facade.options import FacadeOptions
from tests.counting import SOURCE
from tests.stack import Rollout, until


def set_by_kubernetes(service, port):
    prefix = service.upper().replace("-", "_")
    url = f"tcp://127.0.0.1:{port}"
    values = {
        "SERVICE_HOST": "127.0.0.1",
        "SERVICE_PORT": port,
        "SERVICE_PORT_GRPC": port,
        "PORT": url,
        f"PORT_{port}_TCP": url,
        f"PORT_{port}_TCP_PROTO": "tcp",
        f"PORT_{port}_TCP_PORT": port,
        f"PORT_{port}_TCP_ADDR": "127.0.0.1",
    }
    return {f"{prefix}_{name}": str(value) for name, value in values.items()}


async def test_every_command_runs_beside_services_of_our_names_with_only_the_brokers_config(stack, session):
    for role in ("client", "worker", "admin"):
        (stack.folder / role).write_text(f"token-of-{role}")
    config = stack.folder / "broker.toml"
    config.write_text(
        f'listen = "127.0.0.1:{free_port()}"\nworkers = 0\n'
        'token-file = "client"\nworker-token-file = "worker"\nadmin-token-file = "admin"\n'
        f'[bundles.main]\nsource = "{SOURCE}"\n'
    )
    stack.environment |= set_by_kubernetes("episode-broker", free_port()) | set_by_kubernetes("gym-facade", free_port())
    stack.environment["EPISODE_BROKER_CONFIG"] = str(config)

    async def output_of(*command):
        code, output = await stack.run(*command)
        assert code == 0, output
        return output

    broker = await stack.start("episode-broker", "serve").listening()
    worker = stack.start("episode-broker", "worker")
    facade = await stack.start("gym-facade", "serve", "--port=0").listening()
    client = Client(broker.address, credentials=Credentials("token-of-client"))

    async def has_joined():
        assert worker.popen.poll() is None, worker.output
        return [each["health"] for each in (await client.status())["workers"]] == ["ready"]

    await until(has_joined)
    assert (await Rollout(session, facade).count_to(2))["reward"] == 2
    status, episodes, warm, reload, _, _ = await asyncio.gather(
        output_of("episode-broker", "status", "--json"),
        output_of("episode-broker", "episodes", "--json"),
        output_of("episode-broker", "warm", "main", "--split=eval"),
        output_of("episode-broker", "reload"),
        output_of("episode-broker", "check", SOURCE),
        output_of("gym-facade", "export", SOURCE, stack.folder / "gym"),
    )
    assert json.loads(status)["bundles"][0]["name"] == "main"
    assert json.loads(episodes)["reward"] == 2
    assert warm.startswith("warming 4 episodes")
    assert reload == "reloaded: nothing has changed\n"
    assert "draining" in await output_of("episode-broker", "drain")
    assert await broker.ended() == 0


@pytest.fixture
def options(tmp_path, monkeypatch):
    """Reads a command's options, with `config` in the file that the variable names."""

    def options(model, config="", **variables):
        (tmp_path / "config.toml").write_text(config)
        for name, value in ({"config": str(tmp_path / "config.toml")} | variables).items():
            monkeypatch.setenv(f"EPISODE_BROKER_{name.upper()}", value)
        parser = facade_cli.build_parser() if model is FacadeOptions else build_parser()
        return read_options(model, parser.parse_args(["worker" if model is WorkerOptions else "serve"]))

    return options


@pytest.mark.parametrize(
    ("config", "address"),
    [
        ("capacity = 4", "127.0.0.1:7400"),
        ('listen = "0.0.0.0:7500"', "127.0.0.1:7500"),
        ('listen = "[::]:7500"', "[::1]:7500"),
        ('listen = "0.0.0.0:7500"\nadvertise = "cpu-0:7500"', "cpu-0:7500"),
        ('broker = "cpu-1:7500"\nport = 8000', "cpu-1:7500"),
    ],
)
def test_the_brokers_address_is_taken_from_another_commands_config(options, config, address):
    assert options(WorkerOptions, config).broker == address


def test_nothing_else_is_taken_from_the_brokers_config(options):
    assert options(FacadeOptions, 'listen = "127.0.0.1:7500"\nworkers = 8').workers == 1


def test_a_variable_beats_the_brokers_config(options):
    assert options(FacadeOptions, 'listen = "127.0.0.1:7500"', broker="cpu-0:1").broker == "cpu-0:1"


def test_a_broker_with_tls_is_trusted_by_its_own_certificate(options, tmp_path):
    found = options(WorkerOptions, 'capacity = 4\ntls-cert = "cert.pem"\ntls-key = "key.pem"')
    assert (found.tls_ca, found.tls_key) == (tmp_path / "cert.pem", None)


def test_a_misspelt_key_in_a_commands_own_config_is_still_refused(options):
    with pytest.raises(BrokerError, match='Did you mean "bundle"'):
        options(FacadeOptions, 'port = 8000\nbundel = "a"')


@pytest.mark.parametrize(("value", "port"), [("tcp://127.0.0.1:7400", 7401), ("udp://[::1]:53", 7401), ("8000", 8000)])
def test_the_port_variable_counts_unless_kubernetes_set_it(options, value, port):
    assert options(FacadeOptions, port=value).port == port


def test_a_port_that_is_mistyped_is_still_refused(options):
    with pytest.raises(BrokerError, match="EPISODE_BROKER_PORT is '80o0'"):
        options(FacadeOptions, port="80o0")


def test_no_workers_for_the_broker_does_not_stop_a_facade(options):
    assert options(ServeOptions, workers="0").workers == 0
    assert options(FacadeOptions, workers="0").workers == 1


def test_a_worker_presents_its_own_token_when_the_brokers_variables_name_both(options):
    assert options(WorkerOptions, token_file="client", worker_token_file="worker").token_file.name == "worker"


def test_a_facade_takes_only_the_way_to_the_broker_from_a_workers_config(options):
    found = options(FacadeOptions, 'broker = "cpu-1:7500"\nbundle = "a"\nslots = 4')
    assert (found.broker, found.bundle) == ("cpu-1:7500", "")


def test_a_misspelt_key_in_the_brokers_config_is_refused_by_the_broker_and_stops_no_other_command(options):
    config = 'listen = "127.0.0.1:7500"\ncapasity = 4'
    assert options(WorkerOptions, config).broker == "127.0.0.1:7500"
    with pytest.raises(BrokerError, match='Did you mean "capacity"'):
        options(ServeOptions, config)


def test_a_config_that_mixes_the_brokers_keys_with_a_facades_is_refused(options):
    with pytest.raises(BrokerError, match='"capacity" is not a setting here'):
        options(FacadeOptions, "port = 8000\ncapacity = 4")
