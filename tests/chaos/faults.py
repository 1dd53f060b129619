"""A broker, two facades and three workers, with a proxy on every link, and the faults that can befall them."""

import contextlib
import os
import signal

from examples.ports import free_port
from tests.chaos.cluster import ORPHAN_TIMEOUTS, Cluster
from tests.proxy import Proxy

WORKER_TIMEOUT = 5


class Failing(Cluster):
    async def start(self, *, replay, deduplicate=True):
        self._proxies = contextlib.AsyncExitStack()
        stack = self.stack
        command = ["episode-broker"] if deduplicate else ["python", "-m", "tests.chaos.forgetful_broker"]
        flags = ["--capacity=64", f"--worker-timeout={WORKER_TIMEOUT}", *ORPHAN_TIMEOUTS, *["--replay"] * replay]
        self.broker = await stack.start(
            *command, *self.events.serve, f"--listen=127.0.0.1:{free_port()}", *flags
        ).listening()
        self.streams = [await self._proxy(self.broker) for _ in range(4)]
        self.facades = [await stack.facade(proxy) for proxy in self.streams[:2]]
        self.workers = [stack.worker(proxy) for proxy in self.streams[2:]]
        self.fronts = [await self._proxy(facade) for facade in self.facades]

    async def stop(self):
        await self._proxies.aclose()

    async def _proxy(self, target):
        return await self._proxies.enter_async_context(Proxy(target))

    def series(self):
        processes = [self.kill_facade, self.freeze_facade, self.kill_worker, self.freeze_worker, self.kill_broker]
        processes += [self.events.hand_over, self.events.change_bundle]
        return [self._link_faults(), processes, [self.events.lose_trainer]]

    def may_mask(self, kind):
        return True

    async def _disturb(self, proxy, how):
        proxy.delay = self.chance.uniform(0.005, 0.05) if how == "delay" else 0
        proxy.blackhole(how == "blackhole")
        if how != "cut":
            await self.lasting(3)
        if how == "cut" or (how == "blackhole" and self.chance.random() < 0.5):
            proxy.cut()
        proxy.delay = 0
        proxy.blackhole(False)

    def _link_faults(self):
        def fault(name, proxies, how):
            def disturb():
                return self._disturb(self.chance.choice(proxies), how)

            disturb.__name__ = f"{how}_{name}"
            return disturb

        links = {"http": self.fronts, "facade_stream": self.streams[:2], "worker_stream": self.streams[2:]}
        return [fault(name, proxies, how) for name, proxies in links.items() for how in ("cut", "delay", "blackhole")]

    async def kill_facade(self):
        await self.chance.choice(self.facades).restart()

    async def freeze_facade(self):
        await self._freeze(self.chance.choice(self.facades).pid, 3)

    async def kill_worker(self):
        for pid in await self._a_worker():
            with contextlib.suppress(ProcessLookupError):  # one of an earlier version may just have ended
                os.kill(pid, signal.SIGKILL)
            await self._restart_hand_started(pid)

    async def freeze_worker(self):
        for pid in await self._a_worker():
            await self._freeze(pid, 2 * WORKER_TIMEOUT)

    async def kill_broker(self):
        await self.broker.restart()

    async def _a_worker(self):
        ready = await self.ready_workers()
        return [self.chance.choice(ready)["pid"]] if ready else []

    async def _restart_hand_started(self, pid):
        for worker in self.workers:
            if worker.pid == pid:
                await worker.ended()
                worker.start()

    async def _freeze(self, pid, longest):
        with contextlib.suppress(ProcessLookupError):  # the broker ends a frozen worker of its own
            os.kill(pid, signal.SIGSTOP)
            await self.lasting(longest)
            os.kill(pid, signal.SIGCONT)
