"""A broker without replay, two facades and three workers, to which only `Events` happen. Nothing may be masked."""

from examples.ports import free_port
from tests.chaos.cluster import Cluster


class Healthy(Cluster):
    async def start(self):
        flags = ["--capacity=64", "--workers=2", f"--listen=127.0.0.1:{free_port()}"]
        self.broker = await self.stack.start("episode-broker", *self.events.serve, *flags).listening()
        self.workers = [self.stack.worker(self.broker)]
        self.fronts = [await self.stack.facade(self.broker) for _ in range(2)]

    def series(self):
        return [self.events.series()]

    def may_mask(self, kind):
        return False
