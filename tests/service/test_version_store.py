"""Snapshots, and the versions that a broker starts with."""

import shutil
from dataclasses import replace

import pytest

from broker.episodes import BrokerError
from broker.service.version_store import VersionStore
from broker.sources import snapshot
from broker.sources.spec import SourceSpec
from broker.sources.version import Version


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "bundles/shop/tasks").mkdir(parents=True)
    (tmp_path / "bundles/shop/tasks/a.json").write_text("first")
    return tmp_path / "bundles/shop"


@pytest.fixture
def store(tmp_path):
    (tmp_path / "state").mkdir()
    return VersionStore(tmp_path / "state", is_ours=True)


def start(store, folder, **settings):
    versions = store.resume("shop", SourceSpec(str(folder), **settings))
    store.record({"shop": versions})
    store.remove_all_but({"shop": versions})
    return versions


def task_of(version):
    return (version.spec.folder / "tasks/a.json").read_text()


def edit(folder):
    (folder / "tasks/a.json").write_text("second")


def test_a_snapshot_has_its_folders_name_and_paths_lead_where_they_did(store, folder):
    (folder.parent / "data").mkdir()
    (folder.parent / "data/large").write_text("outside")
    (folder / "outer").symlink_to("../data")
    (folder / "inner").symlink_to(folder / "tasks")
    [version] = start(store, folder)
    edit(folder)
    copy = version.spec.folder
    found = [(copy / path).read_text() for path in ("tasks/a.json", "inner/a.json", "outer/large", "../data/large")]
    assert (copy.name, found) == ("shop", ["first", "first", "outside", "outside"])

    store.remove_all_but({})
    assert not copy.exists() and (folder.parent / "data/large").exists()


def test_an_edit_is_taken_up_after_a_drain_and_not_after_a_crash(store, folder, caplog):
    start(store, folder)
    edit(folder)
    assert list(map(task_of, start(store, folder))) == ["first"]
    assert "has been edited" in caplog.text
    store.clear()
    assert list(map(task_of, start(store, folder))) == ["second"]


def test_another_reward_after_a_crash_is_a_new_version_beside_the_old(store, folder):
    start(store, folder)
    assert [each.spec.reward for each in start(store, folder, reward="value")] == ["", "value"]


def test_a_version_whose_snapshot_is_gone_is_kept_only_while_its_folder_is_unchanged(store, folder):
    [first] = start(store, folder)
    shutil.rmtree(first.spec.snapshot)
    assert start(store, folder) == [first]
    edit(folder)
    assert list(map(task_of, start(store, folder))) == ["second"]


def test_a_record_that_cannot_be_read_does_not_stop_a_start(store, folder, tmp_path):
    (tmp_path / "state/versions.json").write_text("[")
    assert list(map(task_of, start(store, folder))) == ["first"]


@pytest.mark.parametrize(
    ("limit", "value", "cause"), [("MAX_BYTES", 4, "too large"), ("MIN_FREE_BYTES", 2**62, "no room")]
)
def test_a_folder_that_cannot_be_copied_is_served_in_place(store, folder, monkeypatch, caplog, limit, value, cause):
    monkeypatch.setattr(snapshot, limit, value)
    [version] = start(store, folder)
    assert version.spec.folder == folder
    assert "served in place" in caplog.text and cause in caplog.text


def test_a_folder_that_changes_as_it_is_copied_is_refused(store, folder):
    version = Version.read(SourceSpec(str(folder)))
    edit(folder)
    with pytest.raises(BrokerError, match="changed while it was copied"):
        store.keep(version)


def test_whatever_decides_a_score_makes_another_version_and_a_timeout_does_not(folder):
    spec = SourceSpec(str(folder))
    moved = shutil.copytree(folder, folder.with_name("moved"))
    changes = [{}, {"source": str(moved)}, {"reward": "a"}, {"sandbox": "fork"}, {"episode_api": True}]
    assert len({Version.read(replace(spec, **change)).name for change in changes}) == len(changes)
    assert Version.read(replace(spec, sandbox_wait=5)).name == Version.read(spec).name
