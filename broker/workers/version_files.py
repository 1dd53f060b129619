"""Where a worker gets the files of the version that it is to serve. The broker checks their digest in any case.

1. A worker that shares the broker's state folder reads the broker's snapshot.
2. Any other takes a snapshot of its host's copy, if it was given one, or if one at the broker's path is that version.
3. Otherwise it fetches the broker's snapshot.

A source of which there is no snapshot is read in place, as `in_place.py` says.
"""

import contextlib
from dataclasses import replace
from pathlib import Path

import grpc

from broker.episodes import BrokerError
from broker.sources.spec import SourceSpec
from broker.sources.versions import snapshot
from broker.sources.versions.version import Version
from broker.wire import archive
from broker.wire import broker_pb2 as pb
from broker.wire.broker_pb2_grpc import BrokerServiceStub
from broker.wire.channel import Credentials, dial


def find_here(spec: SourceSpec, welcome: pb.Welcome, place: Path, *, shares_state: bool) -> SourceSpec | None:
    """None if this host lacks the version."""
    if not welcome.snapshot:
        return spec
    brokers = replace(spec, snapshot=welcome.snapshot)
    if shares_state and _has_version(brokers, welcome):
        return brokers
    if spec.source != welcome.source:
        return snapshot.take(spec, place)
    if not _has_version(spec, welcome):
        return None
    own = snapshot.take(spec, place)
    return own if _has_version(own, welcome) else None  # it may have been edited meanwhile


def digest_to_report(spec: SourceSpec, welcome: pb.Welcome) -> str:
    """The broker compares only digests, so a copy that differs in its other modules gives one that cannot match."""
    if spec.snapshot and spec.snapshot == welcome.snapshot:  # which `find_here` has just read
        return welcome.digest
    version = replace(Version.read(spec), spec=replace(spec, source=welcome.source))
    differs_elsewhere = version.digest == welcome.digest and welcome.version != version.name
    return version.name if differs_elsewhere else version.digest


def _has_version(spec: SourceSpec, welcome: pb.Welcome) -> bool:
    with contextlib.suppress(OSError, BrokerError):
        return Version.read(spec).name == welcome.version
    return False


async def fetch(
    spec: SourceSpec, welcome: pb.Welcome, place: Path, broker: str, credentials: Credentials
) -> SourceSpec:
    request = pb.FetchRequest(bundle=welcome.bundle, version=welcome.version)
    try:
        async with dial(broker, credentials) as channel:
            stub = BrokerServiceStub(channel)  # type: ignore[no-untyped-call]
            await archive.unpack(stub.Fetch(request, metadata=credentials.metadata), place)
    except grpc.aio.AioRpcError as error:
        raise BrokerError(f'cannot fetch bundle "{welcome.bundle}" from the broker: {error.details()}') from None
    return replace(spec, snapshot=str(place / Path(welcome.snapshot).name))
