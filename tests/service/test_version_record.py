"""The record of the versions in use, and the version that a bundle starts with."""

import json
import shutil
from dataclasses import asdict

import pytest

from broker.core.lifecycle.plans import Recorded, starting_version
from broker.service.version_record import VersionRecord
from broker.settings.options import BundleTable
from broker.sources.versions.version import Version


@pytest.fixture
def task(tmp_path):
    (tmp_path / "shop/tasks").mkdir(parents=True)
    (tmp_path / "shop/tasks/a.json").write_text("first")
    return tmp_path / "shop/tasks/a.json"


@pytest.fixture
def record(tmp_path):
    (tmp_path / "state").mkdir()
    return VersionRecord(tmp_path / "state", is_ours=True)


def kept(record, task, *, is_pinned=True, **settings):
    table = BundleTable(source=str(task.parent.parent), **settings)
    return Recorded("shop", record.take_snapshot(Version.read(table.spec)), table, is_pinned)


def test_what_is_saved_is_read_back_and_other_snapshots_go(record, task):
    dropped = kept(record, task, reward="other")
    saved = [kept(record, task, is_pinned=False, capacity=3), kept(record, task, reward="value")]
    record.save(saved)
    task.write_text("second")
    assert record.read() == saved and dropped.version.spec.folder is None


@pytest.mark.parametrize(
    ("is_pinned", "settings", "holds_back"), [(True, {}, True), (False, {}, False), (True, {"reward": "a"}, False)]
)
def test_an_edit_is_held_back_only_by_a_pinned_version_of_the_same_settings(
    record, task, caplog, is_pinned, settings, holds_back
):
    old = kept(record, task, is_pinned=is_pinned)
    task.write_text("second")
    found = kept(record, task, **settings).version
    assert starting_version("shop", found, [old]) == (old.version if holds_back else found)
    assert ("has been edited" in caplog.text) is holds_back


def test_a_version_whose_snapshot_is_gone_is_kept_only_while_its_folder_is_unchanged(record, task):
    saved = kept(record, task)
    record.save([saved])
    shutil.rmtree(saved.version.spec.snapshot)
    assert record.read() == [saved]
    task.write_text("second")
    assert record.read() == []


def test_a_record_with_no_tables_pins_each_bundles_last_version(record, task, tmp_path):
    versions = [kept(record, task, reward=reward).version for reward in "ab"]
    entries = [{"spec": asdict(each.spec), "digest": each.digest} for each in versions]
    (tmp_path / "state/versions.json").write_text(json.dumps({"shop": entries}))
    assert [(each.version, each.is_pinned) for each in record.read()] == [(versions[0], False), (versions[1], True)]


@pytest.mark.parametrize("text", ["[", "[]", '{"shop": [{}]}', '{"shop": [1]}'])
def test_a_record_that_cannot_be_read_does_not_stop_a_start(record, tmp_path, caplog, text):
    (tmp_path / "state/versions.json").write_text(text)
    assert record.read() == [] and "read afresh" in caplog.text
