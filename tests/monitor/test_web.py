import asyncio
import base64
import ssl
from urllib.parse import urlsplit

import aiohttp
import pytest
import trustme

from broker.monitor.history import INTERVAL, History
from broker.wire import broker_pb2 as pb
from examples.ports import free_port
from tests import counting
from tests.monitor.watching import broker_with_page

PATHS = ("", "page.js", "page.json", "metrics")


async def statuses(session, broker, method="GET", **options):
    async def one(path):
        async with session.request(method, broker.page + path, **options) as reply:
            assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
            return reply.status

    return {await one(path) for path in PATHS}


async def test_without_a_token_the_page_is_read_only_and_answers_only_to_loopback_names(stack, session):
    broker = await broker_with_page(stack)
    for host in ("localhost:1234", "127.0.0.1", "[::1]:80", "[::1]"):
        assert await statuses(session, broker, headers={"Host": host}) == {200}
    for host in ("rebound.example", "127.0.0.1.example:80", "localhost.example", ""):
        assert await statuses(session, broker, headers={"Host": host}) == {403}
    assert await statuses(session, broker, "POST") == {405}

    quiet = broker.output
    for request, answer in (
        (b"GET /../web.py HTTP/1.1\r\nHost: localhost\r\n\r\n", b" 404 "),
        (b"GET / HTTP/1.1\r\nHost: localhost\r\nno colon\r\n\r\n", b" 400 "),
        (b"\x16\x03\x01 hello\r\n\r\n", b" 400 "),
    ):
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(broker.page).port)
        writer.write(request)
        assert answer in await reader.readline()
        writer.close()
    assert broker.output == quiet


async def test_with_tokens_only_a_clients_or_an_admins_opens_the_page(stack, session):
    tokens = {"EPISODE_BROKER_TOKEN": "cli:ent", "EPISODE_BROKER_WORKER_TOKEN": "w", "EPISODE_BROKER_ADMIN_TOKEN": "a"}
    broker = await broker_with_page(stack, env=tokens)

    def basic(pair):
        return f"Basic {base64.b64encode(pair).decode()}"

    assert await statuses(session, broker) == {401}
    for header in ("Bearer w", "Bearer", "cli:ent", basic(b"a:"), basic(b"a"), basic(b":\xff"), "Basic =a", "Basic é"):
        assert await statuses(session, broker, headers={"Authorization": header}) == {401}, header
    for header in ("Bearer cli:ent", "bearer a", basic(b"anyone:cli:ent"), basic(b":a")):
        assert await statuses(session, broker, headers={"Authorization": header, "Host": "cpu-host"}) == {200}, header


async def test_the_page_uses_the_brokers_mutual_tls(stack, session):
    authority, folder = trustme.CA(), stack.folder
    server = authority.issue_cert("127.0.0.1", "localhost")
    authority.cert_pem.write_to_path(folder / "ca")
    server.cert_chain_pems[0].write_to_path(folder / "cert")
    server.private_key_pem.write_to_path(folder / "key")
    broker = await broker_with_page(stack, *(f"--tls-{name}={folder / name}" for name in ("ca", "cert", "key")))
    quiet = broker.output

    def presenting(issuer):
        context = ssl.create_default_context(cafile=folder / "ca")
        if issuer:
            issuer.issue_cert("client").configure_cert(context)
        return context

    for issuer in (None, trustme.CA()):
        with pytest.raises(aiohttp.ClientError):
            await statuses(session, broker, ssl=presenting(issuer))
    with pytest.raises(aiohttp.ClientError):
        await session.get(broker.page.replace("https", "http"))
    assert await statuses(session, broker, ssl=presenting(authority)) == {200}
    assert broker.output == quiet


async def test_a_port_that_is_taken_is_one_line(stack):
    async with await asyncio.start_server(print, "127.0.0.1", 0) as taken:
        addresses = (f"--web=127.0.0.1:{taken.sockets[0].getsockname()[1]}", f"--listen=127.0.0.1:{free_port()}")
        code, output = await stack.run("episode-broker", "serve", counting.SOURCE, *addresses)
    assert code == 1
    assert output.endswith("Choose another address with --web.\n") and output.count("\n") == 1


def test_history_keeps_a_quarter_of_an_hour_of_the_bundles_that_are_served():
    history = History()
    for number in range(2000):
        bundle = pb.BundleStatus(name="b", usage=pb.Usage(scored=3 * number, queued=number))
        history.add(pb.StatusResponse(bundles=[bundle]), number * INTERVAL)
    series = history.series("b")
    assert (series["at"][0], series["at"][-1]) == (INTERVAL - 900, 0)
    assert series["queued"] == list(range(1550, 2000))
    assert set(series["scored"]) == {3 * 60 / INTERVAL}
    history.add(pb.StatusResponse(), 5000)
    with pytest.raises(KeyError):
        history.series("b")
