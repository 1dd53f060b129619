from broker.service.changes import changes
from broker.settings.options import BundleTable, JobTable, ServeOptions
from broker.settings.reading import Settings
from broker.sources.versions.version import Version


def described(files, options=None, **tables):
    bundles = {name: BundleTable(source="shop", **table) for name, table in tables.items()}
    versions = {name: Version(table.spec, repr(files), files) for name, table in bundles.items()}
    return Settings(options or ServeOptions(), bundles), versions


def test_a_reload_names_each_bundle_setting_file_and_job_that_changed_and_no_other():
    old, before = described({"same": b"1", "edited": b"1", "gone": b"1"}, kept={}, dropped={})
    files = {"same": b"1", "edited": b"2"} | {f"new-{number}": b"1" for number in range(7)}
    options = ServeOptions(total_capacity=9, jobs={"train": JobTable(weight=3)})
    new, after = described(files, options, kept={"reward": "value", "capacity": 4}, fresh={})

    assert changes(old, old, before, before) == []
    assert changes(old, new, before, after) == [
        "total-capacity unset -> 9",
        'bundle "dropped": removed',
        f'bundle "kept": version {before["kept"].name} -> {after["kept"].name}; changed edited; '
        "added new-0, new-1, new-2, new-3, new-4 and 2 more; removed gone; reward unset -> value; capacity unset -> 4",
        f'bundle "fresh": added, at version {after["fresh"].name}',
        'job "train": weight 1.0 -> 3.0',
    ]
