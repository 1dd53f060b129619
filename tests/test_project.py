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
from broker.settings import read_settings
from broker.wire import broker_pb2 as pb
from gym_facade.app import Facade
from gym_facade.options import FacadeOptions
from scripts.reference import PAGE, rewritten
from tests.stack import BIN, ROOT, free_port

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def first_cells(page, heading):
    section = page.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"(?m)^\| `([^`]+)` \|(.*)", section)


def test_the_committed_stubs_are_the_protos(tmp_path):
    run("scripts/stubs.sh", tmp_path)
    made = sorted((tmp_path / "broker/wire").iterdir())
    assert len(made) == 3
    for path in made:
        assert path.read_bytes() == (ROOT / "broker/wire" / path.name).read_bytes(), "run `make stubs`"


def test_the_proto_does_not_break_the_released_one():
    run(BIN / "buf", "breaking", "--against", "tests/released")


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
    assert [cell for cell, _ in first_cells(PAGE, "RPCs")] == [service.full_name, *service.methods_by_name]
    assert {cell for cell, _ in first_cells(ROOT / "docs/failures.md", "Kinds")} == {"failure_kind", *Kind}


def test_the_reference_has_the_real_python_names():
    modules = first_cells(PAGE, "Python")
    assert len(modules) == 5
    for name, cell in modules:
        module, listed = importlib.import_module(name), set(re.findall(r"`(\w+)`", cell))
        assert listed <= vars(module).keys() and listed == set(getattr(module, "__all__", listed))


def test_our_failure_kinds_are_gyms_or_in_its_form_for_extensions():
    from nemo_gym.failure_kinds import is_namespaced, is_registered

    assert all(is_registered(kind) or is_namespaced(kind) for kind in Kind)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_in_the_manual_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_file_that_the_manual_names_exists(page):
    named = re.findall(r"`((?:broker|gym_facade|proto|tests)/[\w./]+)`", page.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_manuals_config_is_accepted(tmp_path):
    [config] = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs/operations.md").read_text())
    (tmp_path / "broker.toml").write_text(config)
    settings = read_settings(build_parser().parse_args(["serve", f"--config={tmp_path / 'broker.toml'}"]))
    assert (settings.bundles["workshop"].capacity, settings.options.jobs["eval"].cap) == (64, 16)


async def test_the_readmes_commands_run_as_typed(stack):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", PAGES[0].read_text())
    commands = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    assert " ".join(command[1] for command in commands) == "demo train test check export serve serve tasks status"
    make, target = commands.pop(1)  # which needs torch, so it is only looked up
    code, output = await stack.run(shutil.which(make), "--dry-run", target)
    assert (code, "examples.train" in output) == (0, True), output
    assert commands.pop(1) == (ROOT / ".ci/run").read_text().split()[-2:]  # which is what is running now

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
