"""No import cycle, between modules or between packages. Imports in functions and for type checking count too."""

import graphlib
from collections import defaultdict

import grimp
import pytest


def imports_between_modules(*packages):
    graph = grimp.build_graph(*packages, cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def imports_between_packages(*packages):
    """Each import, counted where its two names part: `a.x.one -> a.y.two` is `a.x -> a.y`."""
    imports = defaultdict(set)
    for importer, modules in imports_between_modules(*packages).items():
        for module in modules:
            for ours, theirs in zip(lineage(importer), lineage(module), strict=False):
                if ours != theirs:
                    imports[ours].add(theirs)
                    break
    return imports


def lineage(module):
    """`a.x.one` gives `a`, `a.x`, `a.x.one` and `a.x.one.__init__`, which stands for a package's own file."""
    parts = [*module.split("."), "__init__"]
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def cycle_in(imports):
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return set()


def test_no_modules_import_each_other_in_a_ring():
    assert cycle_in(imports_between_modules("broker", "gym_facade")) == set()


def test_no_packages_import_each_other_in_a_ring():
    assert cycle_in(imports_between_packages("broker", "gym_facade")) == set()


def test_only_one_package_imports_agentenv():
    graph = grimp.build_graph("broker", "gym_facade", include_external_packages=True, cache_dir=None)
    importers = [
        each for name in ("agent_env", "agentenv_protocol") for each in graph.find_modules_that_directly_import(name)
    ]
    assert {".".join(module.split(".")[:3]) for module in importers} == {"broker.sources.agentenv"}


def test_nothing_imports_filelock_which_would_fail_a_verifier_that_forks_beside_another():
    assert "filelock" not in grimp.build_graph("broker", include_external_packages=True, cache_dir=None).modules


@pytest.fixture
def write_package(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(files):
        for name, text in files.items():
            path = tmp_path / "ring" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            (path.parent / "__init__.py").touch()
            path.write_text(text)

    return write


@pytest.mark.parametrize(
    "back",
    ["import ring.a", "def late():\n    import ring.a", "import typing\nif typing.TYPE_CHECKING:\n    import ring.a"],
    ids=["plain", "in a function", "for type checking"],
)
def test_a_ring_of_modules_is_found(write_package, back):
    write_package({"a.py": "import ring.b", "b.py": "import ring.c", "c.py": back})
    assert cycle_in(imports_between_modules("ring")) == {"ring.a", "ring.b", "ring.c"}


def test_a_ring_of_packages_is_found_although_no_module_is_in_one(write_package):
    write_package({"top.py": "import ring.inner.low", "inner/low.py": "", "inner/high.py": "import ring.top"})
    assert cycle_in(imports_between_modules("ring")) == set()
    assert cycle_in(imports_between_packages("ring")) == {"ring.top", "ring.inner"}
