"""A broker with no tokens: anybody on its host is a client, and only its owner is more."""

import json
import os
import sys

import pytest

from broker.client import Client
from broker.monitor.explorer import PAGES
from broker.service.access import Access, Role
from broker.settings.options import BrokerOptions
from broker.wire.caller import Caller
from examples.ports import free_port
from tests.counting import SOURCE
from tests.monitor.watching import broker_with_page
from tests.other_user import AS_OTHER_USER, UID, needs_root
from tests.service.test_access import RPCS
from tests.stack import BIN, Rollout, until, workers

DENIED_RPCS = """
import grpc, sys
address, *rpcs = sys.argv[1:]
with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
    for rpc in rpcs:
        try:
            next(channel.unary_stream(rpc)(b"", metadata=[("authorization", "Bearer guess")]), None)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                print(rpc.rpartition("/")[2])
"""
PAGE_STATUSES = """
import http.client, json, sys
address, *paths = sys.argv[1:]
statuses = {}
for path in paths:
    connection = http.client.HTTPConnection(address)
    connection.request("GET", path)
    statuses[path] = connection.getresponse().status
print(json.dumps(statuses))
"""


def roles_of(caller, **options):
    access = Access(BrokerOptions(**options), "for-its-own-workers")
    return {role for role in Role if access.allows(caller, (role,))}


def test_a_caller_whose_user_is_unknown_is_only_a_client():
    assert roles_of(Caller("", ("127.0.0.1", 7400))) == {Role.CLIENT}
    assert roles_of(Caller("", ("127.0.0.1", 7400), ("127.0.0.1", 0))) == {Role.CLIENT}


def test_the_brokers_own_workers_may_be_any_user_and_are_no_admins():
    assert roles_of(Caller("for-its-own-workers", ("127.0.0.1", 7400))) == {Role.CLIENT, Role.WORKER}


def test_insecure_opens_only_the_address_that_is_beyond_loopback():
    options = {"insecure": True, "web": "0.0.0.0:7480"}
    assert roles_of(Caller("", ("0.0.0.0", 7480)), **options) == set(Role)
    assert roles_of(Caller("", ("127.0.0.1", 7400)), **options) == {Role.CLIENT}


@needs_root
async def test_another_user_may_play_and_watch_but_not_work_administer_or_read_transcripts(stack, session):
    broker = await broker_with_page(stack)
    serve = ("serve", f"--broker={broker.address}", "--port=0")
    their_facade = await stack.start(*AS_OTHER_USER, BIN / "gym-facade", *serve).listening()
    rollout = await Rollout(session, their_facade).seed()

    _, denied = await stack.run(*AS_OTHER_USER, sys.executable, "-c", DENIED_RPCS, broker.address, *RPCS)
    assert set(denied.split()) == {"Work", "Fetch", "Drain", "Reload", "Cancel", "ListEpisodes", "ListTasks"}

    for command in (("cancel", "--job=default"), ("worker",)):
        code, output = await stack.run(*AS_OTHER_USER, BIN / "episode-broker", *command, f"--broker={broker.address}")
        assert (code, "only for the user who runs it" in output) == (1, True), output

    ask = (sys.executable, "-c", PAGE_STATUSES, broker.page.split("/")[2], "/", "/page.json", "/metrics", *PAGES)
    _, theirs = await stack.run(*AS_OTHER_USER, *ask)
    assert json.loads(theirs) == {"/": 200, "/page.json": 200, "/metrics": 200} | dict.fromkeys(PAGES, 403)
    _, ours = await stack.run(*ask)
    assert not {401, 403} & set(json.loads(ours).values())

    await rollout.call("increment")
    assert (await rollout.verify())["reward"] == 1


@needs_root
async def test_an_owner_who_is_not_root_administers_and_root_does_not(stack):
    os.chown(stack.folder, UID, UID)
    os.chown(stack.counting, UID, UID)
    serve = ("serve", SOURCE, f"--listen=127.0.0.1:{free_port()}", "--workers=0")
    broker = await stack.start(*AS_OTHER_USER, BIN / "episode-broker", *serve).listening()
    drain = (BIN / "episode-broker", "drain", f"--broker={broker.address}")
    assert "only for the user who runs it" in (await stack.run(*drain))[1]
    assert await stack.run(*AS_OTHER_USER, *drain) == (0, "draining, with 0 episodes open\n")
    assert await broker.ended() == 0


@pytest.mark.parametrize("listen", ["localhost:{}", "[::1]:{}", "127.0.0.1:0"])
async def test_the_owner_works_and_administers_on_any_loopback_address(stack, listen):
    broker = await stack.broker(f"--listen={listen.format(free_port())}", "--workers=0")
    worker = stack.worker(broker)
    await until(lambda: workers(broker, "ready") if worker.popen.poll() is None else pytest.fail(worker.output))
    assert await Client(broker.address).reload() == []
