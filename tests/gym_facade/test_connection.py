"""Our protocol around uvicorn's, with the real app above it and a transport below that records each write."""

import asyncio
import logging

import pytest
from uvicorn.server import ServerState

from broker.client.episode import Step, TooManyHeld
from broker.episodes import MAX_ARGUMENT_BYTES, MIB, Output
from gym_facade.server.processes import server_config
from tests.gym_facade.scripted import NEVER, ScriptedBroker, app_over, with_middleware

PIECE = 64 * 1024


def post(*headers, step=0, length=2):
    cookie = f"Cookie: episode_broker={'0' * 32}.{step}.ol."
    lines = ["POST /read HTTP/1.1", "Host: facade", "User-Agent: aiohttp", cookie, f"Content-Length: {length}"]
    return "\r\n".join([*lines, *headers, "", ""]).encode()


class Wire(asyncio.Transport):
    def __init__(self, config):
        super().__init__()
        self.writes = []
        self.written = asyncio.Event()
        self.server_state = ServerState()
        self._is_closing = False
        self._protocol = config.http_protocol_class(config=config, server_state=self.server_state, app_state={})
        self._protocol.connection_made(self)

    def deliver(self, data):
        for start in range(0, len(data), PIECE):
            if not self._is_closing:
                self._protocol.data_received(data[start : start + PIECE])

    async def settle(self):
        """Waits until every request has ended, and a close has been reported."""
        while self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks)
        await asyncio.sleep(0)

    def write(self, data):
        assert not self._is_closing
        self.writes.append(data)
        self.written.set()

    def close(self):
        if not self._is_closing:
            self._is_closing = True
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, None)

    def is_closing(self):
        return self._is_closing

    def pause_reading(self):
        pass

    def resume_reading(self):
        pass


@pytest.fixture
def broker():
    return ScriptedBroker()


@pytest.fixture(params=["bare", "middleware"])
async def wire(request, broker, caplog):
    app = app_over(broker)
    config = server_config(lambda: with_middleware(app) if request.param == "middleware" else app, workers=1)
    config.load()
    async with app.router.lifespan_context(app):
        opened = Wire(config)
        yield opened
        opened.close()
        await opened.settle()
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


@pytest.mark.parametrize("headers", [(), ("Connection: close",)])
async def test_a_replys_head_and_body_are_one_write(wire, headers):
    wire.deliver(post(*headers) + b"{}")
    await wire.settle()
    [written] = filter(None, wire.writes)
    assert written.startswith(b"HTTP/1.1 200") and written.endswith(b"\r\n\r\nran read")


async def test_a_caller_that_waits_for_leave_to_send_its_body_gets_it(wire):
    wire.deliver(post("Expect: 100-continue"))
    await wire.written.wait()
    wire.deliver(b"{}")
    await wire.settle()
    assert [written[:12] for written in wire.writes if written] == [b"HTTP/1.1 100", b"HTTP/1.1 200"]


async def test_past_max_held_the_connection_ends_with_no_reply(wire, broker):
    broker.answers["step"].append(TooManyHeld())
    wire.deliver(post() + b"{}")
    await wire.settle()
    assert (wire.is_closing(), wire.writes, broker.operations) == (True, [], ["step"])


async def test_replies_are_written_in_order_before_a_later_request_is_hung_up_on(wire, broker):
    broker.answers["step"] += [Step(Output("first"), 2, 1), Step(Output("second"), 3, 2), TooManyHeld()]
    wire.deliver(3 * (post(step=1) + b"{}"))
    await wire.settle()
    replies = b"".join(wire.writes).split(b"HTTP/1.1 ")[1:]
    assert [reply.partition(b"\r\n\r\n")[2] for reply in replies] == [b"first", b"second"]
    assert wire.is_closing()


@pytest.mark.parametrize("answered", [0, 1], ids=["the first of two", "the second of two"])
async def test_a_request_is_withdrawn_when_its_caller_goes(wire, broker, answered):
    broker.answers["step"] += [Step(Output("ok"), 2, 1)] * answered + [NEVER]
    wire.deliver(2 * (post(step=1) + b"{}"))
    await broker.waiting.wait()
    wire.close()
    await broker.withdrawn.wait()
    await wire.settle()
    assert "give_up" not in broker.operations


async def test_a_request_that_the_stopping_server_cancels_is_hung_up_on_and_not_masked(wire, broker):
    broker.answers["step"].append(NEVER)
    wire.deliver(post() + b"{}")
    await broker.waiting.wait()
    for task in wire.server_state.tasks:
        task.cancel()
    await wire.settle()
    assert (wire.is_closing(), wire.writes, broker.operations) == (True, [], ["step"])


@pytest.mark.parametrize(
    ("step", "then", "is_doubted"),
    [(0, b"", True), (1, b"", False), (0, b"POST /rea", False)],
    ids=["a first call", "a later call", "a first call whose caller went on"],
)
async def test_a_cut_just_after_a_first_calls_reply_puts_it_in_doubt(wire, broker, step, then, is_doubted):
    wire.deliver(post(step=step) + b"{}")
    await wire.settle()
    wire.deliver(then)
    wire.close()
    await wire.settle()
    assert broker.operations == ["step"] + ["doubt"] * is_doubted


async def test_a_head_is_refused_just_past_one_mebibyte_even_behind_a_request_that_waits(wire, broker):
    broker.answers["step"].append(NEVER)
    wire.deliver(post(f"Padding: {'x' * (MIB - 1024)}", length=MIB) + bytes(MIB))
    await broker.waiting.wait()
    wire.deliver(b"POST /read HTTP/1.1\r\nPadding: " + b"x" * MIB)
    [written] = wire.writes
    assert written.startswith(b"HTTP/1.1 400") and b"1 MiB" in written and wire.is_closing()


async def test_the_unread_rest_of_a_refused_body_is_no_head(wire):
    wire.deliver(post(length=MAX_ARGUMENT_BYTES + 1))
    await wire.settle()
    wire.deliver(bytes(MAX_ARGUMENT_BYTES + 1) + post() + b"{}")
    await wire.settle()
    assert [written[:12] for written in wire.writes if written] == [b"HTTP/1.1 413", b"HTTP/1.1 200"]


async def test_an_idle_connection_is_kept_for_longer_than_gyms_client_keeps_it(gyms_client):
    from nemo_gym.server_utils import get_global_aiohttp_client

    connector = get_global_aiohttp_client().connector
    assert server_config(None, workers=1).timeout_keep_alive > 2 * connector._keepalive_timeout
