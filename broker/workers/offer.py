"""What a worker tells the broker of the source that it has opened."""

import hashlib
import os

from broker.episodes import MAX_BODY_BYTES, MIB, BrokerError, Catalog
from broker.wire import broker_pb2 as pb
from broker.wire import codec
from broker.wire.stream import Stream


class Offer:
    def __init__(self, source: str, digest: str, catalog: Catalog) -> None:
        encoded = codec.encode_catalog(catalog).SerializeToString(deterministic=True)
        if len(encoded) > MAX_BODY_BYTES:
            raise BrokerError(f"the tasks of {source} take over {MAX_BODY_BYTES // MIB} MiB. Split the bundle.")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._catalog = catalog
        self._ready = pb.Ready(digest=digest, catalog_digest=hashlib.sha256(encoded).hexdigest(), cores=cores)

    async def ready_report(self, welcome: pb.Welcome, stream: Stream[pb.Report]) -> pb.Report:
        """Sends whatever must come ahead of the report."""
        report = pb.Report(ready=self._ready)
        if welcome.wants_catalog:
            report.ready.catalog.CopyFrom(codec.encode_catalog(self._catalog))
        return report
