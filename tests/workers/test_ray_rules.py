"""What the Ray launcher decides without a cluster."""

import os
import subprocess
import sys

import pytest
from ray._private.runtime_env.packaging import unzip_package

from broker.episodes import BrokerError
from broker.launchers.ray.dial_back import address_to_dial, certificate_to_trust
from broker.launchers.ray.launcher import CALM, Scale
from broker.settings.options import BrokerOptions, BundleTable
from broker.sources.spec import SourceSpec
from broker.sources.versions.version import Version
from broker.workers.ray.driver import worker_environment
from broker.workers.ray.messages import Connected
from broker.workers.ray.needs import Needs, Node
from broker.workers.ray.source_copy import MAX_BYTES, SourceCopy
from tests.bundles import workshop_copy


def table(**settings):
    return BundleTable(source="any", **settings)


def cluster(*addresses):
    return Connected(addresses[0], [Node(address, {}, grouped=False) for address in addresses])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        *(({"ray_resources": text}, "Write NAME=N") for text in ("a", "=1", "a=x", "a=0", "a=-1", "a=nan", "a=inf")),
        ({"ray_resources": "a=1, a=2"}, "twice"),
        ({"ray_resources": "gpu=1"}, "never holds a GPU"),
        ({"ray_resources": "CPU=1"}, "--ray-cpus"),
        ({"ray_cpus": 1e-9}, "ray-cpus is 1e-09"),
    ],
)
def test_a_request_that_ray_could_not_count_is_refused(settings, cause):
    with pytest.raises(BrokerError, match=cause):
        Needs.of(table(**settings))


def test_a_nodes_room_is_set_by_its_scarcest_resource():
    node = Node("", {"CPU": 0.3, "memory": 2 << 30, "disk": 5}, grouped=False)

    def room(**settings):
        return Needs.of(table(ray_cpus=0.1, **settings)).room_on(node)

    assert [room(), room(ray_memory=1024), room(ray_resources="disk=4"), room(ray_resources="tape=1")] == [3, 2, 1, 0]


def test_workers_are_added_at_once_and_given_back_only_after_a_calm():
    scale, limits = Scale(), table(workers=1, max_workers=4, ray_slots=8)
    demand_at = {0: 0, 1: 17, 2: 1000, 3: 9, 1 + CALM: 0, 2 + CALM: 0, 3 + CALM: 0}

    assert [scale.wanted(limits, demand, now) for now, demand in demand_at.items()] == [1, 3, 4, 4, 4, 2, 1]


@pytest.mark.parametrize(("workers", "wanted"), [(0, 1), (2, 2)])
def test_with_no_maximum_a_queue_gets_the_minimum_and_at_least_one_worker(workers, wanted):
    assert Scale().wanted(table(workers=workers), 1000, 0) == wanted


@pytest.mark.parametrize(
    ("options", "nodes", "address"),
    [
        ({"listen": "127.0.0.1:0"}, ["127.0.0.1"], "127.0.0.1:99"),
        ({"listen": "0.0.0.0:99"}, ["203.0.113.1", "203.0.113.2"], "203.0.113.1:99"),
        ({"listen": "[::]:99"}, ["2001:db8::1"], "[2001:db8::1]:99"),
        ({"listen": "cpu-host:99"}, ["203.0.113.1"], "cpu-host:99"),
        ({"listen": "127.0.0.1:99", "advertise": "tunnel:1"}, ["203.0.113.1"], "tunnel:1"),
    ],
)
def test_workers_dial_an_address_that_their_nodes_can_reach(options, nodes, address):
    assert address_to_dial(BrokerOptions(**options), 99, cluster(*nodes)) == address


def test_loopback_is_refused_when_the_cluster_has_another_host():
    with pytest.raises(BrokerError, match=r"node 203\.0\.113\.2 cannot reach. Pass --listen 0\.0\.0\.0:99"):
        address_to_dial(BrokerOptions(listen="127.0.0.1:99"), 99, cluster("127.0.0.1", "203.0.113.2"))


def test_mutual_tls_is_refused(tmp_path):
    with pytest.raises(BrokerError, match="workers on Ray have none"):
        certificate_to_trust(BrokerOptions(tls_ca=tmp_path / "ca.pem"))


def test_a_worker_runs_in_the_brokers_python_if_its_node_has_that_and_else_in_the_one_on_its_path(
    tmp_path, monkeypatch
):
    def install(path):
        path.write_text(f"#!/bin/sh\necho '{path.name}'")
        path.chmod(0o755)

    def started():
        command = ["/bin/sh", "-c", f"exec {worker_environment({})['py_executable']}"]
        return subprocess.check_output(command, env={"PATH": str(tmp_path)}, text=True).strip()

    monkeypatch.setattr(sys, "executable", str(tmp_path / "our $python"))
    install(tmp_path / "python3")
    assert started() == "python3"
    install(tmp_path / "our $python")
    assert started() == "our $python"


@pytest.mark.parametrize("job", [{"py_executable": "/opt/python"}, {"pip": ["ours"]}, {"conda": "ours"}])
def test_a_job_that_has_chosen_a_python_keeps_it(job):
    assert "py_executable" not in worker_environment(job)


def test_a_bundles_copy_has_its_digest_and_its_modes(tmp_path, monkeypatch):
    bundle, archive = workshop_copy(tmp_path / "shop"), tmp_path / "packed.zip"
    (tmp_path / "outside").write_text("linked")
    (bundle / "link").symlink_to(tmp_path / "outside")
    (bundle / "run.sh").touch(0o755)
    os.utime(bundle / "run.sh", (0, 0))  # before any date that a zip can hold
    (bundle / ".venv").mkdir()
    (bundle / ".venv" / "lib64").symlink_to(tmp_path)

    packed = SourceCopy.pack(SourceSpec(str(bundle)), archive)
    unzip_package(str(archive), str(tmp_path / "node"), remove_top_level_directory=False, unlink_zip=False)
    monkeypatch.chdir(tmp_path / "node")
    copy = SourceSpec(packed.open())

    assert copy.folder != bundle and Version.read(copy).digest == Version.read(SourceSpec(str(bundle))).digest
    assert (copy.folder / "run.sh").stat().st_mode & 0o100 and not (copy.folder / ".venv").exists()


@pytest.mark.parametrize("reason", ["large", "linked"])
def test_a_bundle_that_cannot_travel_whole_is_read_from_the_brokers_path(tmp_path, reason):
    bundle = workshop_copy(tmp_path / "shop")
    if reason == "linked":
        (bundle / "data").symlink_to(tmp_path)
    else:
        with (bundle / "data").open("wb") as file:
            file.truncate(MAX_BYTES + 1)

    assert SourceCopy.pack(SourceSpec(str(bundle)), tmp_path / "packed").open() == ""
    assert not (tmp_path / "packed").exists()


@pytest.mark.parametrize("source", ["python:psutil:anything", "an-installed-name", "http://127.0.0.1:1"])
def test_what_is_installed_or_remote_does_not_travel(tmp_path, source):
    assert SourceCopy.pack(SourceSpec(source), tmp_path / "packed") == SourceCopy()
