"""Cancels a request whose caller has gone, under a server that gives us no `Connection`.

The broker must hear of it: a call that nobody waits for is withdrawn, and its resend is known for one. ASGI tells only
a task that listens, and a second task for each request is why `gym-facade serve` does not go this way.
"""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send


async def serve_until_disconnect(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Runs the app for one request. Only a cancellation that is not the caller's doing is raised."""
    handler = asyncio.current_task()
    assert handler
    listener: asyncio.Task[None] | None = None
    has_gone = False

    async def listen() -> None:
        nonlocal has_gone
        if (await receive())["type"] == "http.disconnect":
            has_gone = True
            handler.cancel()

    async def receive_then_listen() -> Message:
        nonlocal listener
        message = await receive()
        if message["type"] == "http.request" and not message.get("more_body"):
            listener = asyncio.create_task(listen())
        return message

    async def stop_listening_and_send(message: Message) -> None:
        if listener:
            listener.cancel()  # the end of a reply reads as a disconnect too
        await send(message)

    try:
        await app(scope, receive_then_listen, stop_listening_and_send)
    except asyncio.CancelledError:
        if not has_gone or handler.uncancel():
            raise
    finally:
        if listener:
            listener.cancel()
