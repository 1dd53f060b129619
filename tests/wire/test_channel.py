import asyncio

import grpc

from broker.episodes import MIB
from broker.wire.channel import SHARED_OPTIONS, Credentials, dial
from tests.stack import PATIENCE


async def test_a_large_frame_leaves_with_no_window_update_which_a_slow_link_would_hold_up():
    async def never_read(requests, context):
        await asyncio.Future()

    handlers = {"Play": grpc.stream_stream_rpc_method_handler(never_read)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("test", handlers)], options=SHARED_OPTIONS)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with dial(f"127.0.0.1:{port}", Credentials()) as channel, asyncio.timeout(PATIENCE):
            call = channel.stream_stream("/test/Play")()
            for _ in range(32):
                await call.write(bytes(MIB))
            assert not call.done()
    finally:
        await server.stop(0)
