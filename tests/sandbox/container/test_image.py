"""Images, built by the real buildah on a base that needs no registry."""

import asyncio
import logging
import secrets
import shutil
import sys

import psutil
import pytest

from broker.episodes import BrokerError
from broker.sandbox import cache
from broker.sandbox.container.engine import open_engine
from broker.sandbox.container.image import build_image, load_archive, ready_image, save_for_other_hosts
from broker.sandbox.container.store import Store
from broker.sandbox.options import SandboxOptions
from broker.workers.scratch import is_alive
from tests.sandbox.container.images import image_of, said, without_registries
from tests.sandbox.fork.images import write_files
from tests.sandbox.fork.test_separation import IN_A_NAMESPACE_THAT_ALLOWS_NO_MORE, output_of
from tests.stack import until

OPEN_AN_ENGINE = """
import asyncio, pathlib, sys
from broker.episodes import BrokerError
from broker.sandbox.container.engine import open_engine
from broker.sandbox.options import SandboxOptions
try:
    asyncio.run(open_engine(SandboxOptions(), pathlib.Path(sys.argv[1])).__aenter__())
except BrokerError as error:
    print(error)
"""


@pytest.fixture
def context(tmp_path):
    return tmp_path / "a context: one, two"


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    for name, value in without_registries(tmp_path / "a cache").items():
        monkeypatch.setenv(name, value)


def from_scratch(context, text, **options):
    return image_of(context, "COPY a /a", base="scratch", files={"a": text}, **options)


def steps_in(caplog):
    return [record.message for record in caplog.records if "STEP" in record.message]


async def test_an_image_is_built_once_for_each_content_with_progress_and_shares_layers(
    container_cache, context, caplog
):
    caplog.set_level(logging.INFO)
    lines = f"RUN date +%N >/{secrets.token_hex()}", "COPY a /a"
    write_files(context, {"Dockerfile": "\n".join(["FROM debian:bookworm-slim", *lines]), "a": "1"})
    first, *others = await asyncio.gather(*(build_image(context, SandboxOptions()) for _ in range(3)))
    assert others == [first, first]
    assert [step.partition(": ")[2] for step in steps_in(caplog)] == ["FROM debian:bookworm-slim", *lines]
    changed = await image_of(context, *lines, files={"a": "2"})
    assert changed.layers[0] != first.layers[0]
    assert changed.layers[1:] == first.layers[1:]


async def test_a_dockerfile_saved_on_windows_builds_alike(container_cache, context):
    context.mkdir()
    (context / "Dockerfile").write_bytes(b'\xef\xbb\xbffrom debian:bookworm-slim\r\n\r\nENV A=1\r\nCMD ["a", "b"]\r\n')
    image = await build_image(context, SandboxOptions())
    assert (image.variables["A"], image.command) == ("1", ("a", "b"))


async def test_an_image_with_no_shell_and_no_user_list_runs_its_command(empty_cache, context, engine):
    context.mkdir()
    shutil.copy(shutil.which("catatonit"), context / "static")
    image = await image_of(context, "COPY static /", 'ENTRYPOINT ["/static"]', 'CMD ["-V"]', "USER 9", base="scratch")
    status, output = await (await engine.start(image)).run(image.command)
    assert status == 0 and b"version" in output


async def test_a_failed_build_shows_its_step_and_the_end_of_its_log_in_one_line(container_cache, context):
    with pytest.raises(BrokerError) as raised:
        await image_of(context, "RUN seq 5000; head -c 200000 /dev/zero | tr '\\0' x; echo; echo no $((1+1)); exit 7")
    [line] = str(raised.value).splitlines()
    assert line.startswith("Dockerfile: its build failed at STEP 2/2: RUN seq 5000")
    assert "no 2" in line and "exit status 7" in line and len(line) < 1000


@pytest.mark.parametrize("name", ["absent:1", "two words", "a\nRUN touch /b"])
async def test_an_image_that_cannot_be_had_is_refused_by_name(empty_cache, name):
    with pytest.raises(BrokerError, match=name):
        await ready_image(name, SandboxOptions())


async def test_a_file_that_is_no_image_is_refused(empty_cache, tmp_path):
    (tmp_path / "a.tar").write_text("text")
    with pytest.raises(BrokerError, match=r"a.tar cannot be loaded: .*docker save"):
        await load_archive(tmp_path / "a.tar", SandboxOptions())


async def test_the_callers_timeout_stands_still_during_a_build_and_then_runs_on(container_cache, context):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(4) as clock:
            cache.opening_deadline.set(clock)
            image = await image_of(context, f"RUN sleep 4; touch /{context.parent.name}")
            await asyncio.Event().wait()
    assert image.layers


async def test_a_build_that_is_cancelled_leaves_no_process_and_can_be_made_again(container_cache, context):
    def sleepers():
        return [each for each in psutil.Process().children(recursive=True) if each.name() == "sleep"]

    building = asyncio.create_task(image_of(context, "RUN setsid sleep 600"))
    [sleeper] = await until(sleepers)
    building.cancel()
    await until(lambda: not is_alive(sleeper))
    with pytest.raises(BrokerError, match=r"took over 1 s. Raise --build-timeout"):
        await image_of(context, "RUN setsid sleep 600", build_timeout=1)


async def test_past_the_caches_size_the_images_used_longest_ago_go_and_one_in_use_stays(empty_cache, context):
    held = await from_scratch(context, "1" * 400_000, cache_size=1)
    layers = [held.layers[0]]
    for name in "234":
        layers.append((await from_scratch(context, name * 400_000, cache_size=1)).layers[0])
    assert [layer.exists() for layer in layers] == [True, False, False, True]
    assert ((await from_scratch(context, "2" * 400_000)).layers[0] / "a").read_text() == "2" * 400_000


async def test_a_loaded_image_is_never_removed(empty_cache, context, tmp_path):
    await save_for_other_hosts(await from_scratch(context, "1" * 2_000_000), SandboxOptions())
    [archive] = cache.images_folder().glob("*/image")
    options = SandboxOptions(layer_dir=tmp_path / "layers")
    await load_archive(archive, options)
    await from_scratch(context, "2", cache_size=1, layer_dir=options.layer_dir)
    assert sorted(path.stat().st_size for path in Store(options).folder.glob("layers/overlay/*/diff/a")) == [
        1,
        2_000_000,
    ]


async def test_a_host_that_shares_the_cache_takes_a_saved_image_and_needs_no_base(
    container_cache, context, tmp_path, caplog
):
    line = f"RUN date +%N >/{tmp_path.name} && useradd -m app"
    built = await image_of(context, line)
    await save_for_other_hosts(built, SandboxOptions())
    caplog.set_level(logging.INFO)
    caplog.clear()
    taken = await image_of(context, line, layer_dir=tmp_path / "another host")
    assert steps_in(caplog) == []
    async with open_engine(SandboxOptions(), tmp_path) as engine:
        script = f"cat /{tmp_path.name}; stat -c %U ~app"
        [seen] = {await said(await engine.start(image), script) for image in (built, taken)}
    assert seen.endswith("\napp")


async def test_a_host_that_lacks_programs_is_told_their_packages(tmp_path, monkeypatch):
    (tmp_path / "catatonit").symlink_to(sys.executable)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BrokerError, match=r"^containers need buildah and bwrap, .*. Install buildah and bubblewrap.$"):
        await open_engine(SandboxOptions(), tmp_path).__aenter__()


async def test_a_host_that_allows_no_user_namespaces_is_refused_with_the_setting(tmp_path):
    [line] = (await output_of(IN_A_NAMESPACE_THAT_ALLOWS_NO_MORE + OPEN_AN_ENGINE, tmp_path)).splitlines()
    assert "Its user.max_user_namespaces is 0" in line
