"""One bundle's Ray job: a process that carries out its launcher's orders, and ends when the launcher hangs up.

It is apart from the broker because Ray takes over its driver's signals and output, blocks, and ends the whole process
when the cluster's head is lost. It owns the actors, so that they end with it however it ends.
"""

import contextlib
import os
import pickle
import queue
import shlex
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import ray

from broker.console import hash_seed
from broker.episodes import BrokerError
from broker.workers.ray import messages
from broker.workers.ray.actor import EpisodeWorker
from broker.workers.ray.messages import Connect, Connected, Create, Ended, Kill, Placed, RunWorker
from broker.workers.ray.needs import Needs, Node
from broker.workers.ray.source_copy import SourceCopy

_GROUP_LABEL = "ray.io/node-group"
_CHOICES_OF_PYTHON = ("py_executable", "pip", "uv", "conda", "container", "image_uri")
_DISOWNED = "its owner has died"
"""What Ray says of every actor once this driver's own node is lost, although it leaves the driver running."""
_LAST_WORDS = 5.0
"""Seconds to leave the cluster in good order, after which the process ends anyway."""


class Driver:
    def __init__(self, launcher: socket.socket) -> None:
        self._launcher = launcher
        self._inbox: queue.SimpleQueue[messages.Order | messages.News | None] = queue.SimpleQueue()
        self._actors: dict[str, Any] = {}
        self._actor_class = ray.remote(EpisodeWorker)
        self._copy = SourceCopy()

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        while (message := self._inbox.get()) is not None:
            match message:
                case Connect():
                    self._tell(self._connect(message))
                case Create(worker, needs):
                    self._create(worker, needs)
                case Placed(worker, _) if worker in self._actors:
                    self._tell(message)
                case RunWorker(assignment) if actor := self._actors.get(assignment.id):
                    self._watch(assignment.id, actor.play.remote(message, self._copy), Ended)
                case Ended(worker, _) if worker in self._actors:
                    ray.kill(self._actors.pop(worker))
                    self._tell(message)
                case Kill(worker) if worker in self._actors:
                    ray.kill(self._actors.pop(worker))
        for actor in self._actors.values():
            ray.kill(actor)
        ray.shutdown()

    def _listen(self) -> None:
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), self._launcher.makefile("rb") as orders:
            while len(header := orders.read(messages.LENGTH.size)) == messages.LENGTH.size:
                (length,) = messages.LENGTH.unpack(header)
                self._inbox.put(pickle.loads(orders.read(length)))
        self._inbox.put(None)
        time.sleep(_LAST_WORDS if ray.is_initialized() else 0)
        os._exit(0)

    def _tell(self, news: messages.News) -> None:
        with contextlib.suppress(OSError):  # the launcher has gone, which `_listen` acts on
            self._launcher.sendall(messages.encode(news))

    def _connect(self, order: Connect) -> Connected | BrokerError:
        with tempfile.TemporaryDirectory(prefix="episode-broker-") as folder:
            archive = Path(folder, "bundle.zip")
            try:
                self._copy = SourceCopy.pack(order.spec, archive)
            except (BrokerError, OSError, UnicodeError) as error:
                return BrokerError(f"cannot pack {order.spec.source} for Ray's nodes: {error}")
            environment = {"working_dir": str(archive)} if self._copy.name else {}
            try:
                ray.init(order.address, runtime_env=environment, log_to_driver=False)
            except Exception as error:
                return BrokerError(
                    f"cannot join the Ray cluster at {order.address}: {_gist(error)}. "
                    "Check that `ray status` works here, and that this host is one of the cluster's nodes."
                )
        nodes = [
            Node(node["NodeManagerAddress"], node["Resources"], _GROUP_LABEL in node["Labels"])
            for node in ray.nodes()
            if node["Alive"]
        ]
        return Connected(ray.util.get_node_ip_address(), nodes)

    def _create(self, worker: str, needs: Needs) -> None:
        try:
            actor = self._actor_class.options(
                name=worker,
                num_cpus=needs.cpus,
                num_gpus=0,
                memory=needs.memory or None,
                resources=dict(needs.custom),
                scheduling_strategy="SPREAD",
                runtime_env=worker_environment(ray.get_runtime_context().runtime_env),
            ).remote()
        except ValueError as error:
            self._tell(Ended(worker, f"was refused by Ray: {_gist(error)}"))
            return
        self._actors[worker] = actor
        self._watch(worker, actor.node.remote(), Placed)

    def _watch(self, worker: str, call: Any, news: Callable[[str, str], messages.News]) -> None:
        call.future().add_done_callback(partial(self._note, worker, news))

    def _note(self, worker: str, news: Callable[[str, str], messages.News], result: Future[str]) -> None:
        error = result.exception()
        if error is None:
            self._inbox.put(news(worker, result.result()))
            return
        if _DISOWNED in str(error):
            with contextlib.suppress(OSError):
                self._launcher.shutdown(socket.SHUT_RDWR)  # the launcher starts another driver
        self._inbox.put(Ended(worker, f"died on Ray: {_gist(error)}"))


def worker_environment(jobs: Mapping[str, Any]) -> dict[str, Any]:
    """A worker adds the hash seed to its job's runtime environment, and the broker's Python if the job chose none.

    A trainer's cluster runs the trainer's Python, beside whose packages AgentEnv often cannot be installed.
    """
    environment: dict[str, Any] = {"env_vars": dict(hash_seed.VARIABLES)}
    if not any(map(jobs.get, _CHOICES_OF_PYTHON)):
        # Ray gives this to a shell on the node, which may have no Python at the broker's path.
        environment["py_executable"] = f'"$(command -v {shlex.quote(sys.executable)} || command -v python3)"'
    return environment


def _gist(error: BaseException) -> str:
    """Ray's errors run to many lines, and the last that names a cause says most."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    causes = [line for line in lines if "Error: " in line or " because " in line]
    gist = causes[-1] if causes else " ".join(lines) or type(error).__name__
    return gist.strip()[:300].removesuffix(".")


if __name__ == "__main__":
    Driver(socket.socket(fileno=0)).run()
    os._exit(0)
