"""What a worker tells the broker of the source that it has opened."""

import logging

from broker.console.text import describe
from broker.episodes import MAX_BODY_BYTES, MIB, BrokerError, Catalog
from broker.host.cpu import usable_cores
from broker.wire import broker_pb2 as pb
from broker.wire import codec, pages
from broker.wire.stream import Stream

log = logging.getLogger(__name__)


class Offer:
    def __init__(self, source: str, digest: str, catalog: Catalog) -> None:
        self._source = source
        self._digest = digest
        self._catalog = catalog
        self._catalog_digest = ""

    async def ready_report(self, welcome: pb.Welcome, stream: Stream[pb.Report]) -> pb.Report:
        """Sends whatever must come ahead of the report. That is `broken` if the catalog cannot be sent."""
        try:
            return pb.Report(ready=await self._ready(welcome, stream))
        except BrokerError as error:
            return pb.Report(broken=codec.valid(str(error)))
        except Exception as error:
            log.debug("the catalog could not be encoded", exc_info=True)
            cause = f"reading the tasks of {self._source} raised {describe(error)}"
            return pb.Report(broken=codec.valid(cause))

    async def _ready(self, welcome: pb.Welcome, stream: Stream[pb.Report]) -> pb.Ready:
        self._catalog_digest = self._catalog_digest or await pages.digest_of(self._catalog)
        ready = pb.Ready(digest=self._digest, catalog_hash=self._catalog_digest, cores=usable_cores())
        if welcome.wants_catalog:
            await self._send_pages(stream)
            ready.catalog.CopyFrom(pages.encode_without_tasks(self._catalog))
        return ready

    async def _send_pages(self, stream: Stream[pb.Report]) -> None:
        start = 0
        async for tasks in pages.pages_of(self._catalog.tasks):
            report = pb.Report(page=pb.Page(catalog_digest=self._catalog_digest, start=start, tasks=tasks))
            size = report.ByteSize()
            if size > MAX_BODY_BYTES:
                task = self._catalog.tasks[start].place
                limit = f"{MAX_BODY_BYTES // MIB} MiB"
                raise BrokerError(f"task {task} of {self._source} takes over {limit}. Shorten its prompt.")
            stream.send(report, size)
            if not await stream.drain():
                return
            start += len(tasks)
