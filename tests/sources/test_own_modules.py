"""Which modules a Python source's version covers, and what a process imports from their snapshot."""

import hashlib
import json
import shutil
import subprocess
import sys
from dataclasses import asdict, replace

import pytest

from broker.core.lifecycle.plans import starting_version
from broker.service.version_record import VersionRecord
from broker.sources.spec import SourceSpec
from broker.sources.versions import snapshot
from broker.sources.versions.version import Version

LOAD = """
import sys
from broker.sources.spec import SourceSpec
print(SourceSpec(sys.argv[1], snapshot=sys.argv[2]).load(None).told)
"""
TELLS = """
from broker.sources import Source
class Env(Source):
    open = start = None
    told = {}
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "home")])
    return tmp_path / "home"


def write(home, files):
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)


def covered(module):
    return set(SourceSpec(f"python:{module}:Env").files())


def told(spec):
    done = subprocess.run(
        [sys.executable, "-P", "-c", LOAD, spec.source, spec.snapshot], capture_output=True, text=True
    )
    return (done.stdout or done.stderr).splitlines()[-1]


def test_a_lone_module_has_those_beside_it_and_the_packages_that_it_imports_and_nothing_else_of_its_folder(home):
    own = {
        "game.py": "import json, numpy, broker\ndef late():\n    from shared.maths import add",
        "levels.py": "",
        "broken.py": "def (",
        "shared/__init__.py": "",
        "shared/maths.py": "import loose.tables",
        "shared/plugins/one.py": "",
        "loose/tables.py": "",
    }
    others = ["json.py", "train.log", ".#game.py", "conda/lib/x.py", "trainer/__init__.py", "loose/runs/x.py"]
    write(home, own | dict.fromkeys([*others, "shared/.venv/x.py", "shared/weights.bin"], ""))
    (home / "shared/plugins/ring").symlink_to(home / "shared")
    assert covered("game") == set(own)


def test_a_module_in_a_package_has_the_package_and_only_the_neighbours_that_it_imports(home):
    own = {"game/__init__.py": "", "game/env.py": "from . import rules", "game/rules.py": "import common"}
    own |= {"game/levels/one.py": "", "common.py": ""}
    write(home, own | {"train.py": ""})
    assert covered("game.env") == set(own)


def test_an_installed_source_has_none_of_the_libraries_beside_it():
    assert {path.partition("/")[0] for path in covered("aiohttp.web")} == {"aiohttp"}
    assert covered("typing_extensions") == {"typing_extensions.py"}


@pytest.mark.parametrize("package", [{"game/__init__.py": ""}, {}], ids=["regular", "namespace"])
def test_a_snapshot_outlasts_an_edit_and_a_removal_and_its_modules_find_the_files_beside_them(home, package):
    env = "from game.inner import rules" + TELLS.format("rules.PRIZE, rules.__file__")
    write(home, package | {"game/env.py": env, "game/inner/rules.py": "PRIZE = 1"})
    spec = SourceSpec("python:game.env:Env")
    version = Version.read(spec)
    kept = snapshot.take(spec, home.parent / "snapshot")

    write(home, {"game/inner/rules.py": "PRIZE = 0.25"})
    assert told(kept) == str((1, str(home / "game/inner/rules.py")))
    assert Version.read(kept).name == version.name != Version.read(spec).name
    shutil.rmtree(home / "game")
    assert told(kept).startswith("(1, ")


def test_a_module_that_is_added_to_the_package_later_is_not_imported(home):
    env = "try:\n    from game.extra import PRIZE\nexcept ImportError:\n    PRIZE = 1" + TELLS.format("PRIZE")
    write(home, {"game/__init__.py": "", "game/env.py": env})
    kept = snapshot.take(SourceSpec("python:game.env:Env"), home.parent / "snapshot")
    write(home, {"game/extra.py": "PRIZE = 0.25"})
    assert told(kept) == "1"


def test_a_recorded_snapshot_of_one_file_keeps_its_name_for_open_episodes_and_new_ones_get_every_module(home):
    code = "from game import rules" + TELLS.format("rules.PRIZE")
    write(home, {"game/__init__.py": "", "game/env.py": code, "game/rules.py": "PRIZE = 1"})
    spec = SourceSpec("python:game.env:Env")
    digest = hashlib.sha256(code.encode()).hexdigest()
    name = hashlib.sha256(repr((spec.source, "", "", False, digest)).encode()).hexdigest()[:12]
    state = home.parent / "state"
    recorded = replace(spec, snapshot=str(state / f"snapshots/{name}/env.py"))
    record = json.dumps({"game": [{"spec": asdict(recorded), "digest": digest}]})
    write(state, {"versions.json": record, recorded.snapshot: code})

    [last] = VersionRecord(state, is_ours=True).read()
    old = last.version
    current = starting_version("game", Version.read(spec), [last])

    assert (old.name, told(old.spec)) == (name, "1")
    assert "game/rules.py" in current.files and current.fingerprint == old.fingerprint
