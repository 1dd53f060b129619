"""`episode-broker serve`: the sockets, the signals and the state folder around a `Broker`."""

import asyncio
import contextlib
import signal
from collections.abc import Callable
from functools import partial

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from broker.console.options import split_address
from broker.console.process import listen, prepare_to_serve
from broker.episodes import MIB, BrokerError
from broker.journal.reader import Reader
from broker.journal.writer import Journal
from broker.service.access import ADMINS, READERS, Access, Role
from broker.service.broker import Broker
from broker.service.launchers import Launchers
from broker.service.rpcs import LAST_REPLIES, Rpcs
from broker.service.state_dir import StateDir, choose_default_state_dir, claim_state_dir
from broker.service.version_record import VersionRecord
from broker.settings.options import BrokerOptions
from broker.settings.reading import Settings
from broker.wire import broker_pb2 as pb
from broker.wire.broker_pb2_grpc import add_BrokerServiceServicer_to_server
from broker.wire.channel import SHARED_OPTIONS

_SERVICE = pb.DESCRIPTOR.services_by_name["BrokerService"].full_name


async def serve(settings: Settings, reread: Callable[[], Settings], announce: Callable[[str], None]) -> None:
    """Serves until stopped. `announce` is given the address once every bundle can play, or has its server down."""
    options = settings.options
    host, port = split_address(options.listen)
    listen(host, port, "--listen").close()  # gRPC does not say why it cannot bind
    folder = options.state_dir or (choose_default_state_dir(options.listen) if port else None)
    async with contextlib.AsyncExitStack() as stack:
        state = stack.enter_context(claim_state_dir(folder))
        access = Access(options, state.token)
        journal = _open_journal(state, options)
        launchers = Launchers(options, state, access)
        broker = Broker(settings, reread, journal, launchers, VersionRecord(state.path, is_ours=state.is_locked))

        server = grpc.aio.server(interceptors=[access], options=[*SHARED_OPTIONS, ("grpc.so_reuseport", 0)])
        rpcs = Rpcs(broker, Reader(journal))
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
                access.port = launchers.port
                server.add_insecure_port(state.socket)
            except RuntimeError as error:
                raise BrokerError(f"cannot listen: {error}. Choose another address with --listen.") from None
            await set_serving(False)
            stack.push_async_callback(server.stop, LAST_REPLIES)
            await server.start()
            if options.web:
                from broker.monitor.web import Gates, web_page

                gates = Gates(
                    status=partial(access.allows, roles=READERS),
                    journal=partial(access.allows, roles=ADMINS),
                    has_admin_token=access.has_token_for(Role.ADMIN),
                )
                page = web_page(options.web, broker.status, journal, gates, options)
                await stack.enter_async_context(page)

        async def serving(has_begun: bool) -> None:
            await set_serving(has_begun)
            if has_begun:
                prepare_to_serve()
                announce(f"{options.listen.rpartition(':')[0]}:{launchers.port}")

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, broker.drain, 0)
        loop.add_signal_handler(signal.SIGTERM, broker.terminate)
        loop.add_signal_handler(signal.SIGHUP, broker.begin_reload)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])  # which `main` has held back until now
        await broker.run(listening, serving, rpcs.hang_up)


def _open_journal(state: StateDir, options: BrokerOptions) -> Journal:
    folder = state.path if options.journal and state.is_locked else None
    journal = Journal(folder, options.journal_size * MIB, options.journal_age)
    if options.journal and not state.is_locked:
        journal.do_without(f"cannot use {state.path}: its disk is full. Free some space, and restart.")
    return journal
