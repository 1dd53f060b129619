"""`episode-broker serve`: the sockets, the signals and the state folder around a `Broker`."""

import asyncio
import contextlib
import signal
from collections.abc import Callable

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from broker.console.options import split_address
from broker.console.process import listen, prepare_to_serve
from broker.episodes import MIB, BrokerError
from broker.journal.reader import Reader
from broker.journal.writer import Journal
from broker.service.access import READERS, Access
from broker.service.broker import Broker
from broker.service.launchers import Launchers
from broker.service.rpcs import Rpcs
from broker.service.state_dir import StateDir, claim_state_dir
from broker.service.version_store import VersionStore
from broker.settings import BrokerOptions, Settings, default_state_dir
from broker.wire import broker_pb2 as pb
from broker.wire.broker_pb2_grpc import add_BrokerServiceServicer_to_server
from broker.wire.channel import SHARED_OPTIONS

_SERVICE = pb.DESCRIPTOR.services_by_name["BrokerService"].full_name
_LAST_REPLIES = 2.0
"""Seconds for the last verdicts to leave before the streams are cut."""


async def serve(settings: Settings, reread: Callable[[], Settings], announce: Callable[[str], None]) -> None:
    """Serves until drained. `announce` is given the address once every bundle can play, or has its server down."""
    options = settings.options
    host, port = split_address(options.listen)
    listen(host, port, "--listen").close()  # gRPC does not say why it cannot bind
    folder = options.state_dir or (default_state_dir(options.listen) if port else None)
    async with contextlib.AsyncExitStack() as stack:
        state = stack.enter_context(claim_state_dir(folder))
        access = Access(options, state.token)
        journal = _open_journal(state, options)
        launchers = Launchers(options, state, access)
        broker = Broker(settings, reread, journal, launchers, VersionStore(state.path, is_ours=state.is_locked))

        server = grpc.aio.server(interceptors=[access], options=[*SHARED_OPTIONS, ("grpc.so_reuseport", 0)])
        reader = Reader(journal)
        rpcs = Rpcs(broker, reader)
        add_BrokerServiceServicer_to_server(rpcs, server)  # type: ignore[no-untyped-call]
        probe = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(probe, server)
        reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

        async def set_serving(serving: bool) -> None:
            statuses = health_pb2.HealthCheckResponse
            for service in ("", _SERVICE):
                await probe.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)

        async def listening() -> None:
            try:
                if access.tls:
                    launchers.port = server.add_secure_port(options.listen, access.tls)
                else:
                    launchers.port = server.add_insecure_port(options.listen)
                server.add_insecure_port(state.socket)
            except RuntimeError as error:
                raise BrokerError(f"cannot listen: {error}. Choose another address with --listen.") from None
            await set_serving(False)
            await server.start()
            stack.push_async_callback(server.stop, _LAST_REPLIES)
            stack.callback(rpcs.finish_streams)
            if options.web:
                from broker.monitor.web import web_page

                page = web_page(options.web, broker.status, lambda token: access.allows(token, READERS), options)
                await stack.enter_async_context(page)

        async def serving(has_begun: bool) -> None:
            await set_serving(has_begun)
            if has_begun:
                prepare_to_serve()
                announce(f"{options.listen.rpartition(':')[0]}:{launchers.port}")

        hangups = asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, broker.drain, 0)
        loop.add_signal_handler(signal.SIGTERM, broker.terminate)
        loop.add_signal_handler(signal.SIGHUP, hangups.set)
        reloads = asyncio.create_task(_reload_on(hangups, broker))
        stack.callback(reloads.cancel)
        await broker.run(listening, serving, rpcs.hang_up)


def _open_journal(state: StateDir, options: BrokerOptions) -> Journal:
    folder = state.path if options.journal and state.is_locked else None
    journal = Journal(folder, options.journal_size * MIB, options.journal_age)
    if options.journal and not state.is_locked:
        journal.do_without(f"cannot use {state.path}: its disk is full. Free some space, and restart.")
    return journal


async def _reload_on(signalled: asyncio.Event, broker: Broker) -> None:
    """No reload waits here for the one before, which it may be meant to replace."""
    async with asyncio.TaskGroup() as reloads:
        while await signalled.wait():
            signalled.clear()
            reloads.create_task(_reload(broker))


async def _reload(broker: Broker) -> None:
    with contextlib.suppress(BrokerError):  # it is in the log
        await broker.reload()
