"""Whom an episode can reach, in both sandboxes. test_hosts.py runs these in a small world, and only there."""

import asyncio
import contextlib
import logging
import os
import shutil
import socket

import psutil
import pytest

from broker.episodes import BrokerError
from broker.sandbox.container.engine import open_engine
from broker.sandbox.container.server import ContainerServer
from broker.sandbox.fork.template import open_template
from broker.sandbox.linux import network
from broker.sandbox.options import SandboxOptions
from broker.sandbox.uplink import barred_addresses
from tests.sandbox.container.images import image_of
from tests.sandbox.fork.images import SERVE, ask, make_image
from tests.sandbox.small_world import BROKER, OUTSIDE, PORT, THIS_HOST
from tests.stack import until


@pytest.fixture(autouse=True)
def _only_in_the_small_world():
    assert set(psutil.net_if_addrs()) == {"lo", "outside", "broker"}


@pytest.fixture(params=["fork", "container"])
async def start(request, tmp_path, container_cache):
    """Starts an episode whose server evaluates what it is sent."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(**settings):
            options = SandboxOptions(**settings)
            folder = tmp_path / str(len(list(tmp_path.iterdir())))
            folder.mkdir()
            if request.param == "fork":
                barred = await barred_addresses(options, BROKER)
                return await (
                    await stack.enter_async_context(open_template(make_image(folder), {}, folder, barred))
                ).start()
            engine = await stack.enter_async_context(open_engine(options, folder, BROKER))
            lines = "COPY server.py /", 'CMD ["python", "/server.py"]'
            image = await image_of(folder / "context", *lines, files={"server.py": SERVE})
            server = ContainerServer()
            await server.start(engine, image, {}, options)
            stack.push_async_callback(server.stop)
            return server

        yield start


def calling(host, port=PORT, timeout=30):
    return f"attempt(lambda: socket.create_connection(({host!r}, {port}), {timeout}).recv(99).decode())"


def pastas():
    return [each for each in psutil.Process().children() if each.name().startswith(("pasta", "passt"))]


@pytest.mark.parametrize("host", [OUTSIDE, "any.example"])
async def test_its_first_call_gets_out_and_only_then_is_pasta_started(start, host):
    server = await start()
    assert await ask(server, calling("localhost", 1)) == "ConnectionRefusedError"
    assert pastas() == []
    assert await ask(server, calling(host)) == "outside"
    assert len(pastas()) == 1
    await server.stop()
    assert pastas() == []


async def test_it_reaches_neither_this_host_nor_the_brokers_nor_another_episode(start):
    for host in ("127.0.0.1", *THIS_HOST, BROKER):
        with socket.create_connection((host, PORT)) as call:
            assert call.recv(99)
    server, other = await start(), await start()
    assert await ask(server, calling(OUTSIDE)) == "outside"
    others_port = int(other.url.rpartition(":")[2])
    for host in ("127.0.0.1", "0.0.0.0", "::1", *THIS_HOST, BROKER, network.ADDRESS, network.GATEWAY, network.RESOLVER):
        for port in (PORT, others_port):
            assert (await ask(server, calling(host, port, timeout=0.5))).endswith("Error"), (host, port)


async def test_with_no_network_a_call_fails_at_once_and_the_episode_goes_on(start):
    server = await start(network="none")
    assert await ask(server, calling(OUTSIDE)) == "OSError"
    assert await ask(server, "[name for _, name in socket.if_nameindex()]") == ["lo"]


async def test_without_pasta_start_up_says_so_and_an_episode_that_calls_out_is_ended(
    start, tmp_path, monkeypatch, caplog
):
    programs = tmp_path / "programs"
    programs.mkdir()
    for name in ("buildah", "bwrap", "catatonit", "du", "newgidmap", "newuidmap", "rm", "true"):
        (programs / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(programs))
    with caplog.at_level(logging.WARNING):
        server = await start()
    assert "Install the package passt, or pass --network none" in caplog.text
    assert await ask(server, "1 + 1") == 2
    [outcome] = await asyncio.gather(ask(server, calling(OUTSIDE)), return_exceptions=True)
    assert isinstance(outcome, Exception)
    assert server.why_ended().startswith("it called out, and this host has no pasta")


async def test_an_episode_whose_pasta_dies_is_ended(start):
    server = await start()
    assert await ask(server, calling(OUTSIDE)) == "outside"
    pastas()[0].kill()
    assert "pasta ended" in await until(server.why_ended)


async def test_a_host_without_tun_is_refused_unless_no_network_is_asked_for(monkeypatch):
    monkeypatch.setattr(network, "TUN", os.devnull + "/tun")
    with pytest.raises(BrokerError, match=r"tun cannot be opened. Allow that, or pass --network none"):
        await barred_addresses(SandboxOptions(), BROKER)
    assert await barred_addresses(SandboxOptions(network="none"), BROKER) is None


async def test_a_server_whose_library_calls_out_on_import_is_not_forked(tmp_path):
    call = f"heard = socket.create_connection(({OUTSIDE!r}, {PORT})).recv(99)"
    library = f"import socket\ntry: {call}\nexcept OSError: heard = b''"
    image = make_image(tmp_path, "import library", libraries={"library.py": library})
    async with open_template(image, {}, tmp_path, []) as template:
        assert template.afresh == "it calls out as it starts"
        assert await ask(await template.start(), "library.heard.decode()") == "outside"
