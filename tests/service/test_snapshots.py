"""Snapshots."""

import shutil
from dataclasses import replace

import pytest

from broker.episodes import BrokerError
from broker.service.version_record import VersionRecord
from broker.sources.spec import SourceSpec
from broker.sources.versions import snapshot
from broker.sources.versions.version import Version


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "bundles/shop/tasks").mkdir(parents=True)
    (tmp_path / "bundles/shop/tasks/a.json").write_text("first")
    return tmp_path / "bundles/shop"


@pytest.fixture
def record(tmp_path):
    (tmp_path / "state").mkdir()
    return VersionRecord(tmp_path / "state", is_ours=True)


def keep(record, folder):
    return record.take_snapshot(Version.read(SourceSpec(str(folder))))


def task_of(version):
    return (version.spec.folder / "tasks/a.json").read_text()


def edit(folder):
    (folder / "tasks/a.json").write_text("second")


def test_a_snapshot_has_its_folders_name_and_paths_lead_where_they_did(record, folder):
    (folder.parent / "data").mkdir()
    (folder.parent / "data/large").write_text("outside")
    (folder / "outer").symlink_to("../data")
    (folder / "inner").symlink_to(folder / "tasks")
    version = keep(record, folder)
    edit(folder)
    copy = version.spec.folder
    found = [(copy / path).read_text() for path in ("tasks/a.json", "inner/a.json", "outer/large", "../data/large")]
    assert (copy.name, found) == ("shop", ["first", "first", "outside", "outside"])

    record.save([])
    assert not copy.exists() and (folder.parent / "data/large").exists()


@pytest.mark.parametrize(
    ("limit", "value", "cause"), [("MAX_BYTES", 4, "too large"), ("MIN_FREE_BYTES", 2**62, "no room")]
)
def test_a_folder_that_cannot_be_copied_is_served_in_place(record, folder, monkeypatch, caplog, limit, value, cause):
    monkeypatch.setattr(snapshot, limit, value)
    version = keep(record, folder)
    assert version.spec.folder == folder
    assert "served in place" in caplog.text and cause in caplog.text


def test_a_folder_that_changes_as_it_is_copied_is_refused(record, folder):
    version = Version.read(SourceSpec(str(folder)))
    edit(folder)
    with pytest.raises(BrokerError, match="changed while it was copied"):
        record.take_snapshot(version)


def test_whatever_decides_a_score_makes_another_version_and_a_timeout_does_not(folder):
    spec = SourceSpec(str(folder))
    moved = shutil.copytree(folder, folder.with_name("moved"))
    changes = [{}, {"source": str(moved)}, {"reward": "a"}, {"sandbox": "fork"}, {"episode_api": True}]
    assert len({Version.read(replace(spec, **change)).name for change in changes}) == len(changes)
    assert Version.read(replace(spec, sandbox_wait=5)).name == Version.read(spec).name
