import pytest

from tests import tiers
from tests.upstreams import ROOT


def exists(entry):
    file, _, test = entry.partition("::")
    path = ROOT / "tests" / file
    return path.is_file() and (not test or f"def {test}(" in path.read_text())


def test_every_entry_names_a_file_or_a_test_that_exists():
    assert sorted(entry for entry in tiers.MAIN_PATH | tiers.SLOW if not exists(entry)) == []


@pytest.mark.parametrize(
    ("test", "fixtures", "is_for_release"),
    [
        ("other.py::test_any", ["served"], False),
        ("other.py::test_any", ["stack"], True),
        ("other.py::test_main[1]", ["stack"], False),
        ("other.py::test_slow[::1]", [], True),
        ("other.py::test_slow_too", [], False),
        ("slow.py::test_any", [], True),
    ],
)
def test_a_test_is_for_release_by_its_fixtures_or_its_entry(monkeypatch, test, fixtures, is_for_release):
    monkeypatch.setattr(tiers, "MAIN_PATH", {"other.py::test_main"})
    monkeypatch.setattr(tiers, "SLOW", {"slow.py", "other.py::test_slow"})
    assert tiers.is_for_release(f"tests/{test}", fixtures) == is_for_release
