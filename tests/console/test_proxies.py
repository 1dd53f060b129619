"""With a proxy set, loopback traffic goes straight, and an environment's other traffic goes to the proxy."""

import asyncio
import http.server
import json
import os
import threading
import urllib.request
from unittest import mock

import pytest

from broker.client import Client
from broker.console.proxies import exempt_loopback
from broker.episodes import Output
from tests import bundles
from tests.counting import Count, Counting
from tests.sources.rollouts import PARAMS
from tests.stack import Rollout
from tests.upstreams import GYM_COUNTER, gym_data

SPELLINGS = ["http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY", "grpc_proxy"]
OUTSIDE = "http://outside.invalid/data"


class Fetching(Counting):
    async def start(self, task):
        return Fetch(self, task)


class Fetch(Count):
    async def call(self, tool, arguments):
        with await asyncio.to_thread(urllib.request.urlopen, OUTSIDE) as reply:
            return Output(reply.read().decode())


@pytest.fixture
def proxy():
    """It forwards nothing, and notes what it was asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            server.asked.append(self.path)
            self.send_response(200 if self.path == OUTSIDE else 503)
            self.end_headers()
            self.wfile.write(b"from the proxy")

        do_GET = do_POST = do_CONNECT = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


async def test_every_kind_of_source_plays_and_only_outside_traffic_meets_the_proxy(
    stack, session, proxy, openenv_server, gym_counter
):
    stack.environment |= dict.fromkeys(SPELLINGS, proxy.url) | {"no_proxy": "", "NO_PROXY": ""}
    config = stack.folder / "broker.toml"
    config.write_text(f'[bundles.agentenv]\nsource = "{bundles.WORKSHOP}"\nreward = "value"\nworkers = 1\n')
    sources = [
        f"openenv={openenv_server.url}/counter",
        f"gym=gym+{gym_counter.url}",
        "python=python:tests.console.test_proxies:Fetching",
    ]
    broker = await stack.broker(f"--config={config}", "--deploy-timeout=60", *sources, source=None)
    facade = await stack.facade(broker, "--bundle=python")
    assert await (await Rollout(session, facade).seed()).call("read") == "from the proxy"

    rows = {
        "openenv": {PARAMS: {"input": "Count."}, "reset": {"target": 1}},
        "gym": gym_data(GYM_COUNTER)[0],
    }
    async with Client(broker.address) as client:
        async with client.play("agentenv", "all", 0) as episode:
            assert "jobs" in (await episode.call("view", {})).text
            assert (await episode.verify()).failure is None
        for bundle, row in rows.items():
            async with client.play(bundle, row=json.dumps(row).encode()) as episode:
                await episode.tools()
    assert [target for target in proxy.asked if "127.0.0.1" in target or "localhost" in target] == []


def after_exempting(**variables):
    with mock.patch.dict(os.environ, variables, clear=True):
        exempt_loopback()
        return dict(os.environ)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_of_a_proxy_exempts_loopback(spelling):
    found = after_exempting(**{spelling: "http://127.0.0.1:1"})
    assert {"localhost", "127.0.0.1", "::1"} <= set(found["no_proxy"].split(","))
    assert found["NO_PROXY"] == found["no_proxy"]


@pytest.mark.parametrize("spelling", ["no_proxy", "NO_PROXY", "no_grpc_proxy"])
def test_the_hosts_that_were_exempt_stay_so(spelling):
    found = after_exempting(http_proxy="http://127.0.0.1:1", **{spelling: ".corp, registry"})
    assert found[spelling].startswith(".corp,registry,localhost,")


def test_a_star_stays_alone_since_only_then_it_means_every_host():
    assert after_exempting(http_proxy="http://127.0.0.1:1", NO_PROXY="*")["no_proxy"] == "*"


def test_without_a_proxy_nothing_is_set():
    assert after_exempting() == {}
