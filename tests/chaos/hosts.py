"""A broker, three workers and two facades on a host each, with tokens and TLS, and the partitions between them.

A partition lasts until it has had its effect, so one that drops nothing fails the run.
"""

import contextlib
import secrets
import shutil

import trustme

from broker.client import Client, Credentials
from broker.episodes import Kind
from tests.chaos.cluster import ORPHAN_TIMEOUTS, Cluster
from tests.chaos.network import dropping, make_hosts
from tests.stack import BIN, Rollout, gym_session, until

WORKER_TIMEOUT = 4
BROKER_TIMEOUT = 8
TOKEN_FLAGS = {"client": "--token-file", "worker": "--worker-token-file", "admin": "--admin-token-file"}


class SeparateHosts(Cluster):
    async def start(self):
        self._hub, *others = make_hosts("broker", "worker-0", "worker-1", "worker-2", "facade-0", "facade-1")
        self._address = f"{self._hub.address}:7400"
        self._authority = trustme.CA()
        flags = ["--replay", "--capacity=64", "--workers=0", f"--worker-timeout={WORKER_TIMEOUT}", *ORPHAN_TIMEOUTS]
        flags += [f"--listen={self._address}", *self._make_secrets()]
        self.broker = self._start_on(self._hub, "episode-broker", *self.events.serve, *flags)
        self._worker_on = {host: self._start_worker(host) for host in others[:3]}
        self._facade_on = {host: self._start_facade(host) for host in others[3:]}
        self.workers = list(self._worker_on.values())
        self.fronts = [await facade.listening() for facade in self._facade_on.values()]
        await self.broker.listening()

    def _make_secrets(self):
        """Returns the broker's flags for them."""
        folder = self.stack.folder
        certificate = folder / "broker.pem"
        self._authority.cert_pem.write_to_path(folder / "ca.pem")
        self._authority.issue_cert(self._hub.address).private_key_and_cert_chain_pem.write_to_path(certificate)
        for role in TOKEN_FLAGS:
            (folder / role).write_text(secrets.token_hex(32))
        tokens = [f"{flag}={folder / role}" for role, flag in TOKEN_FLAGS.items()]
        return [*tokens, f"--tls-cert={certificate}", f"--tls-key={certificate}"]

    def _start_on(self, host, command, *arguments):
        program, *options = host.enter
        return self.stack.start(shutil.which(program), *options, BIN / command, *arguments)

    def _start_worker(self, host):
        return self._start_on(host, "episode-broker", "worker", "--slots=32", *self.dial_flags("worker"))

    def _start_facade(self, host):
        flags = [f"--host={host.address}", "--insecure", *self.dial_flags("client")]
        return self._start_on(host, "gym-facade", "serve", *flags)

    def fronts_for(self, player):
        """Two in three keep to one facade. If all used both, a partition of either would stop every rollout."""
        first, second = self.fronts
        return [[first], [second], [first, second]][player % 3]

    def dial_flags(self, role):
        folder = self.stack.folder
        files = [f"--token-file={folder / role}", f"--tls-ca={folder / 'ca.pem'}"]
        return [f"--broker={self._address}", f"--broker-timeout={BROKER_TIMEOUT}", *files]

    def admin(self):
        token = (self.stack.folder / "admin").read_text()
        return Client(self._address, credentials=Credentials(token, self._authority.cert_pem.bytes()))

    def series(self):
        return [
            [self.part_worker_briefly, self.part_worker_until_given_up, self.part_worker_until_it_exits],
            [self.part_facade_briefly, self.part_facade_until_it_masks],
            self.events.series(),
        ]

    def may_mask(self, kind):
        return kind == Kind.BROKER_UNREACHABLE

    @contextlib.asynccontextmanager
    async def _parting_one_of(self, hosts):
        """Drops the packets from one of these hosts to the broker, or those back, or both."""
        host = self.chance.choice(list(hosts))
        there = (host, self._hub)
        back = (self._hub, host)
        with dropping(*self.chance.choice([[there], [back], [there, back]])):
            await until(lambda: host.is_unanswered_by(self._hub), f"{host.name} to lose packets")
            yield host

    @contextlib.asynccontextmanager
    async def _parting_a_worker(self):
        """Afterwards it joins again. If it has exited, it is started again, as a scheduler would."""
        async with self._parting_one_of(self._worker_on) as host:
            yield host
        worker = self._worker_on[host]

        async def is_back():
            if worker.popen.poll() is not None:
                assert worker.popen.returncode == 1, worker.output
                worker.start()
            return worker.pid in [ready["pid"] for ready in await self.ready_workers()]

        await until(is_back, f"{host.name} to join again")

    async def part_worker_briefly(self):
        async with self._parting_a_worker():
            await self.lasting(WORKER_TIMEOUT / 2)

    async def part_worker_until_given_up(self):
        """It comes back with episodes that have been replayed elsewhere."""
        async with self._parting_a_worker() as host:

            async def is_given_up():
                return host.name not in [worker["host"] for worker in (await self.status())["workers"]]

            await until(is_given_up, f"the broker to give up {host.name}")

    async def part_worker_until_it_exits(self):
        async with self._parting_a_worker() as host:
            await self._worker_on[host].ended()

    async def part_facade_briefly(self):
        async with self._parting_one_of(self._facade_on):
            await self.lasting(BROKER_TIMEOUT / 2)

    async def part_facade_until_it_masks(self):
        async with self._parting_one_of(self._facade_on) as host, gym_session() as session:
            verdict = await Rollout(session, self._facade_on[host]).count_to(1)
            assert verdict.get("failure_kind") == Kind.BROKER_UNREACHABLE, verdict
