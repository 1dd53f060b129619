"""The project keeps its own promises: generated files are current, imports run one way, and the manual is true."""

import importlib
import re
import shlex
import shutil
import subprocess

import pytest

from broker.cli.main import build_parser
from broker.client import Credentials
from broker.episodes import GYM_ROUTES, Kind
from broker.settings.reading import read_settings
from broker.wire import broker_pb2 as pb
from examples.ports import free_port
from gym_facade.app import Facade
from gym_facade.export.options import ExportOptions
from gym_facade.export.request import read_request
from gym_facade.options import FacadeOptions
from scripts.reference import PAGE, rewritten
from tests.stack import BIN, ROOT

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BESIDE_THE_CODE = ("CONTRIBUTING.md", "bench/README.md", "examples/*/README.md", "tests/*/README.md")
PAGES = [*MANUAL, *sorted(page for pattern in BESIDE_THE_CODE for page in ROOT.glob(pattern))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def run(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def section(page, heading):
    return page.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def first_cells(page, heading):
    return re.findall(r"(?m)^\| `([^`]+)` \|(.*)", section(page, heading))


def test_the_committed_stubs_are_the_protos(tmp_path):
    run("scripts/stubs.sh", tmp_path)
    made = sorted((tmp_path / "broker/wire").iterdir())
    assert len(made) == 3
    for path in made:
        assert path.read_bytes() == (ROOT / "broker/wire" / path.name).read_bytes(), "run `make stubs`"


def test_imports_run_one_way():
    run(BIN / "lint-imports", "--no-cache")


def test_the_reference_has_the_real_flags():
    assert PAGE.read_text() == rewritten(PAGE.read_text()), "run `make reference`"


def test_the_reference_has_the_real_routes_rpcs_and_failure_kinds():
    app = Facade(FacadeOptions(), Credentials())
    described = {f"{method.upper()} {path}" for path, methods in app.openapi()["paths"].items() for method in methods}
    listed = {cell.replace("TOOL", "{tool}") for cell, _ in first_cells(PAGE, "The facade's routes")}
    assert listed == described | {"POST /mcp", f"GET {app.openapi_url}"}
    assert {f"/{name}" for name in GYM_ROUTES} <= {cell.split()[1] for cell in listed}
    service = pb.DESCRIPTOR.services_by_name["BrokerService"]
    assert re.findall(r"`([^`]+)`", section(PAGE, "RPCs")) == [service.full_name, *service.methods_by_name]
    assert {cell for cell, _ in first_cells(ROOT / "docs/failures.md", "Kinds")} == {"failure_kind", *Kind}


def test_the_reference_has_the_real_python_names():
    modules = first_cells(PAGE, "Python")
    assert len(modules) == 7
    for name, cell in modules:
        module, listed = importlib.import_module(name), set(re.findall(r"`(\w+)`", cell))
        assert listed <= vars(module).keys() and listed == set(getattr(module, "__all__", listed))


def test_our_failure_kinds_are_gyms_or_in_its_form_for_extensions():
    from nemo_gym.failure_kinds import is_namespaced, is_registered

    assert all(is_registered(kind) or is_namespaced(kind) for kind in Kind)


def test_the_manual_is_short_enough_to_read():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 25_000


@each_page
def test_every_link_in_the_manual_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@each_page
def test_every_source_file_that_the_manual_names_exists(page):
    named = re.findall(r"`((?:broker|gym_facade|proto|tests)/[\w./]+)`", page.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_every_constant_that_the_manual_names_exists():
    source = "".join(path.read_text() for folder in ("broker", "gym_facade") for path in (ROOT / folder).rglob("*.py"))
    named = {name for page in MANUAL for name in re.findall(r"\(`([A-Z_]+)`\)", page.read_text())}
    assert named
    assert named - set(re.findall(r"(?m)^([A-Z_]+) = ", source)) == set()


def test_the_manuals_config_is_accepted(tmp_path):
    [config] = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs/operations.md").read_text())
    (tmp_path / "broker.toml").write_text(config)
    settings = read_settings(build_parser().parse_args(["serve", f"--config={tmp_path / 'broker.toml'}"]))
    assert (settings.bundles["workshop"].capacity, settings.options.jobs["eval"].cap) == (64, 16)


def test_the_manuals_mix_is_accepted(tmp_path):
    [config] = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs/next-run.md").read_text())
    (tmp_path / "mix.toml").write_text(config)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    wanted = read_request(str(tmp_path / "mix.toml"), ExportOptions()).wanted
    assert [(each.name, each.weight) for each in wanted] == [("workshop", 3), ("terminal", None)]


async def test_the_readmes_commands_run_as_typed(stack):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", PAGES[0].read_text())
    commands = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    first = "install init eval export"  # which tests/ecosystem/test_packaging.py runs, from an installed package
    rest = "demo train test check export serve serve tasks status"
    assert " ".join(command[1] for command in commands) == f"{first} {rest}"
    del commands[: len(first.split())]
    make, target = commands.pop(1)  # which needs torch, so it is only looked up
    code, output = await stack.run(shutil.which(make), "--dry-run", target)
    assert (code, "examples.train" in output) == (0, True), output
    assert shlex.join(commands.pop(1)) in (ROOT / ".ci/run").read_text().splitlines()  # which CI runs anyway

    make, target = commands.pop(0)
    code, output = await stack.run(shutil.which(make), target, patience=600)
    assert (code, "32 scored, 0 masked" in output) == (0, True), output

    # The default ports may be somebody else's, so variables move them.
    address = f"127.0.0.1:{free_port()}"
    environment = {"HOME": str(stack.folder), "EPISODE_BROKER_LISTEN": address, "EPISODE_BROKER_PORT": "0"}
    for command in commands:
        words = [word.replace("~", str(stack.folder)) for word in command]
        if command[1] == "serve":
            await stack.start(*words, env=environment).listening()
            environment["EPISODE_BROKER_BROKER"] = address
        else:
            code, output = await stack.run(*words, env=environment)
            assert code == 0, output
    assert "workshop" in output
    assert (stack.folder / "gym/resources_servers/workshop/app.py").exists()
