"""Images, built by the real uv. The packages are the tests' own, so that few tests need an index."""

import asyncio
import logging
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import psutil
import pytest

from broker.episodes import BrokerError
from broker.sandbox.cache import images_folder
from broker.sandbox.fork import build
from broker.sandbox.fork.template import open_template
from broker.sandbox.options import SandboxOptions
from tests.sandbox.fork.caches import cache_in
from tests.stack import ROOT, is_running, until

BUILD = """
import asyncio, pathlib, sys
from broker.sandbox.fork.build import build_image
from broker.sandbox.options import SandboxOptions

asyncio.run(build_image(pathlib.Path(sys.argv[1]), SandboxOptions()))
"""
# A package whose build enters itself in the folder $GATE, and waits until that has a file named `open`.
GATED = {
    "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    '[project]\nname = "word"\nversion = "1"\n',
    "backend.py": """
import os, pathlib, shutil, time

def build_wheel(folder, *_, **__):
    gate = pathlib.Path(os.environ["GATE"])
    (gate / f"{os.getpid()}.build").write_text(" ".join(os.environ))
    while not (gate / "open").exists():
        time.sleep(0.01)
    return os.path.basename(shutil.copy("word-1-py3-none-any.whl", folder))
""",
}


def build_image(context, name="", **options):
    return build.build_image(context, SandboxOptions(**options), name=name)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    for name, value in cache_in(tmp_path / "cache").items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def context(tmp_path):
    return tmp_path / "a context"


@pytest.fixture
def gate(tmp_path, context, monkeypatch):
    """The context's image takes until `gate / "open"` exists."""
    write(context, "COPY . /src", "RUN pip install --no-index /src", files=GATED)
    add_wheel(context)
    folder = tmp_path / "gate"
    folder.mkdir()
    monkeypatch.setenv("GATE", str(folder))
    yield folder
    (folder / "open").touch()


def write(context, *lines, files=None, base="python"):
    dockerfile = "\n".join([f"FROM {base}", 'CMD ["python", "-m", "server"]', *lines])
    for name, text in {"Dockerfile": dockerfile, **(files or {})}.items():
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        (context / name).write_text(text)
    return context


def add_wheel(folder):
    with zipfile.ZipFile(folder / "word-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("word.py", "print('installed')")
        wheel.writestr("word-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: word\nVersion: 1\n")
        wheel.writestr("word-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("word-1.dist-info/RECORD", "")


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def printed_by(image, code):
    return subprocess.check_output([image.python, "-I", "-c", code], text=True).strip()


def attempts():
    return list(images_folder().glob("*/build-*"))


async def builds_at(gate, count):
    await until(lambda: len(list(gate.glob("*.build"))) == count, f"{count} builds")
    return [int(path.stem) for path in gate.glob("*.build")]


async def test_files_go_where_docker_would_put_them(context):
    files = dict.fromkeys(["a.py", "b.py", ".hidden.py", "run.sh", "with space", "data/x", "data/deep/y"], "")
    lines = [
        "WORKDIR /app",
        "COPY --chown=user:user *.py code/",
        "COPY data .",
        "COPY data /srv/data",
        "COPY a.py renamed.py",
        "COPY b.py /srv",
        'ADD ["with space", "missing*", "/opt/"]',
        "COPY --chmod=750 run.sh /usr/local/bin/",
        "RUN rm -rf /srv/data/d* && mkdir /var/state && touch /var/state/log && chmod 700 renamed.py",
        "VOLUME /volume",
    ]

    image = await build_image(write(context, *lines, files=files))

    assert files_in(image.files) == {
        *("app/code/a.py", "app/code/b.py", "app/code/.hidden.py", "app/x", "app/deep/y", "app/renamed.py"),
        *("srv/data/x", "srv/b.py", "opt/with space", "usr/local/bin/run.sh", "var/state/log"),
    }
    modes = [(image.files / name).stat().st_mode & 0o777 for name in ("usr/local/bin/run.sh", "app/renamed.py")]
    assert modes == [0o750, 0o700]
    assert (image.files / "volume").is_dir()
    assert (image.workdir, image.arguments) == ("/app", ("-m", "server"))


async def test_the_base_images_folders_are_there_to_be_copied_into(context):
    lines = [f"COPY a {folder}" for folder in ("/opt", "/tmp", "/var/log", "/usr/local/bin", "/home/app", "/new")]

    image = await build_image(write(context, "RUN useradd -m app && touch /srv/b", *lines, files={"a": ""}))

    assert files_in(image.files) == {"opt/a", "tmp/a", "var/log/a", "usr/local/bin/a", "home/app/a", "new", "srv/b"}


async def test_a_link_is_copied_as_a_link_unless_it_leads_out_of_what_is_copied(context):
    write(context, "COPY . /app", files={"code/a": "", "answers": ""})
    (context / "code/link").symlink_to("../answers")

    assert os.readlink((await build_image(context)).files / "app/code/link") == "../answers"
    with pytest.raises(BrokerError, match=r':3: the link "code/link" leads out'):
        await build_image(write(context, "COPY code /app"))


async def test_an_archive_that_docker_would_unpack_is_refused_whatever_its_name(context):
    with tarfile.open(write(context, "COPY data.bin /a", "ADD data.bin /b") / "data.bin", "w:gz") as archive:
        archive.add(context / "Dockerfile")

    with pytest.raises(BrokerError, match=r":4: .* does not unpack data\.bin"):
        await build_image(context)


async def test_an_image_of_the_first_format_is_not_served(context, monkeypatch):
    with monkeypatch.context() as released:
        released.setattr("broker.sandbox.fork.build._FORMAT", 1)
        old = await build_image(write(context))

    assert (await build_image(context)).files != old.files


async def test_packages_go_into_an_environment_of_the_images_own_with_progress(context, caplog):
    lines = "COPY . /tmp/in", "WORKDIR /tmp/in", "RUN pip install --no-index -f /tmp/in -r requirements.txt"
    add_wheel(write(context, *lines, files={"requirements.txt": "\ufeffword==1\r\n"}))
    before = files_in(context)

    with caplog.at_level(logging.INFO):
        image = await build_image(context, name="envs/a/Dockerfile")

    assert printed_by(image, "import word") == "installed"
    assert printed_by(image, "import importlib.util as u; print(u.find_spec('pytest'))") == "None"
    assert files_in(context) == before
    assert "envs/a/Dockerfile:5: installing packages" in caplog.messages
    assert any(message.startswith("Installed 1 package") for message in caplog.messages)


async def test_a_projects_settings_for_uv_do_not_change_what_pip_installs(context):
    files = {"pyproject.toml": '[tool.uv]\noverride-dependencies = ["word==2"]\n'}
    add_wheel(write(context, "WORKDIR /app", "COPY . .", "RUN pip install --no-index -f . word==1", files=files))

    assert printed_by(await build_image(context), "import word") == "installed"


@pytest.mark.parametrize("layout", ["src/", ""])
async def test_an_editable_package_is_imported_from_the_servers_own_files(context, tmp_path, layout):
    project = '[build-system]\nrequires = ["setuptools"]\n[project]\nname = "server"\nversion = "1"\n'
    main = f"assert __file__ == '/code/{layout}server/__main__.py'\n"
    main += "from http.server import *\nHTTPServer(('', 18765), BaseHTTPRequestHandler).serve_forever()\n"
    files = {"pyproject.toml": project, f"{layout}server/__init__.py": "", f"{layout}server/__main__.py": main}

    image = await build_image(write(context, "COPY . /code", "RUN cd /code && pip install -e .", files=files))

    async with open_template(image, {}, tmp_path / "scratch") as template:
        assert is_running((await template.start()).pid)


async def test_the_same_content_is_built_once_wherever_it_is_and_any_change_again(context, tmp_path):
    first = await build_image(write(context, "COPY a a", files={"a": "1"}))
    again = await build_image(shutil.copytree(context, tmp_path / "copy"))
    (context / "a").write_text("2")
    changed = await build_image(context)

    assert again == first
    assert [(image.files / "a").read_text() for image in (first, changed)] == ["1", "2"]


async def test_an_image_that_was_removed_in_part_is_built_again(context):
    first = await build_image(write(context))
    shutil.rmtree(first.files.parent)

    assert printed_by(await build_image(context), "print(1)") == "1"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("COPY missing.py .", '"missing.py" is not beside the Dockerfile'),
        ("RUN pip install --no-index nothing==1", "nothing"),
        ("RUN pip install -r /absent.txt", "absent.txt"),
        ("COPY Dockerfile /usr/local/lib/python3.13/site-packages/sitecustomize.py", "Python and pip do not read"),
        ("COPY Dockerfile /etc/pip.conf", "Python and pip do not read /etc/pip.conf"),
        ("RUN chmod +x /absent.sh", "'/absent.sh'"),
    ],
)
async def test_a_step_that_fails_is_told_in_one_line_and_leaves_no_image(context, line, cause):
    with pytest.raises(BrokerError) as raised:
        await build_image(write(context, line), name="Dockerfile")

    [message] = str(raised.value).splitlines()
    assert message.startswith("Dockerfile:3: ")
    assert cause in message
    assert not attempts()


async def test_a_cache_that_cannot_be_written_is_named_with_the_fix(context, tmp_path):
    (tmp_path / "cache").touch()

    with pytest.raises(BrokerError, match="Set XDG_CACHE_HOME"):
        await build_image(write(context))


async def test_workers_that_build_at_once_do_the_work_once(context, gate):
    building = asyncio.gather(*(build_image(context) for _ in range(3)))
    await builds_at(gate, 1)
    (gate / "open").touch()

    first, *others = await building

    assert others == [first, first]
    assert len(list(gate.glob("*.build"))) == 1


async def test_hosts_whose_locks_do_not_meet_end_with_one_whole_image(context, gate):
    first = asyncio.create_task(build_image(context))
    await builds_at(gate, 1)
    next(images_folder().glob("*/lock")).unlink()
    second = asyncio.create_task(build_image(context))
    await builds_at(gate, 2)
    (gate / "open").touch()

    assert await first == await second
    assert attempts() == [first.result().files.parent]
    assert printed_by(first.result(), "import word") == "installed"


async def test_a_cancelled_build_ends_its_processes_and_leaves_nothing(context, gate, caplog):
    building = asyncio.create_task(build_image(context))
    [backend] = await builds_at(gate, 1)

    building.cancel()
    await asyncio.wait([building])

    await until(lambda: not is_running(backend), "the end of the package's build")
    assert not attempts()


async def test_a_build_that_was_killed_is_never_used_and_is_removed_a_day_later(context, gate):
    with subprocess.Popen([sys.executable, "-c", BUILD, context], cwd=ROOT) as killed:
        await builds_at(gate, 1)
        for process in [psutil.Process(killed.pid), *psutil.Process(killed.pid).children(recursive=True)]:
            process.kill()
    [abandoned] = attempts()
    (gate / "open").touch()

    image = await build_image(context)
    assert printed_by(image, "import word") == "installed"
    assert abandoned.exists()

    for attempt in attempts():
        os.utime(attempt, (0, 0))
    assert await build_image(context) == image
    assert attempts() == [image.files.parent]


async def test_a_packages_build_sees_the_dockerfiles_variables_and_none_of_our_tokens(context, gate, monkeypatch):
    monkeypatch.setenv("EPISODE_BROKER_TOKEN", "secret")
    (gate / "open").touch()

    await build_image(write(context, "ARG FLAVOUR=plain", "COPY . /src", "RUN pip install --no-index /src"))

    seen = next(gate.glob("*.build")).read_text().split()
    assert "FLAVOUR" in seen
    assert "EPISODE_BROKER_TOKEN" not in seen


async def test_the_python_that_the_base_names_is_used_if_the_host_has_it(context, monkeypatch, caplog):
    monkeypatch.setattr("broker.sandbox.fork.build._OUR_VERSION", "3.0")
    monkeypatch.setattr("broker.sandbox.fork.build._OUR_PYTHON", context / "no such python")
    monkeypatch.setenv("PATH", f"{sys.base_prefix}/bin")
    version = f"{sys.version_info.major}.{sys.version_info.minor}"

    image = await build_image(write(context, base=f"python:{version}-slim"))

    assert printed_by(image, "import sys; print(sys.version)").startswith(f"{version}.")
    assert "WARNING" not in caplog.text


async def test_a_python_that_cannot_be_had_is_replaced_by_ours_with_a_warning_every_time(context, monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    write(context, base="python:3.99")

    for _ in range(2):
        image = await build_image(context, name="Dockerfile")

    assert printed_by(image, "import sys; print(sys.version)") == sys.version
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert len(warnings) == 2
    assert warnings[0].startswith("Dockerfile:1: this host has no Python 3.99")


async def test_a_build_that_takes_too_long_is_ended_and_names_its_setting(context, gate):
    with pytest.raises(BrokerError, match=r"its build took over 0.5 s. Raise --build-timeout"):
        await build_image(context, build_timeout=0.5)
    assert attempts() == []


async def test_past_the_caches_size_the_images_used_longest_ago_go_and_one_in_use_stays(context):
    async def built(name):
        files = {"a": name * 400_000}
        return await build_image(write(context, "COPY a /a", files=files), cache_size=1)

    held = await built("1")
    folders = [held.files]
    for name in "234":
        folders.append((await built(name)).files)
    assert [folder.exists() for folder in folders] == [True, False, False, True]
