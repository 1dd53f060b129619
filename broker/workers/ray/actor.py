"""The Ray actor: the same worker as any other, in a process that Ray has placed.

Its token arrives as a method's argument, which goes straight from the driver to the actor. Ray records and shows an
actor's options and runtime environment, so nothing secret is in those.
"""

import asyncio
import os
import socket
from dataclasses import replace

import grpc
import ray
from grpc_health.v1 import health_pb2, health_pb2_grpc

from broker.console.logs import start_logging
from broker.episodes import BrokerError
from broker.settings.options import state_home
from broker.wire.channel import dial
from broker.workers.ray.messages import RunWorker
from broker.workers.ray.source_copy import SourceCopy
from broker.workers.run import disable_grpc_fork_hooks, run_worker
from broker.workers.scratch import self_cleaning
from broker.workers.worker import Assignment

# Ray leaves every GPU in sight of an actor that asks for none.
_NO_GPUS = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"), "")
_REACH_TIMEOUT = 30.0


class EpisodeWorker:
    def node(self) -> str:
        return f"{socket.gethostname()}/{ray.get_runtime_context().get_node_id()[:8]}"

    def play(self, order: RunWorker, copy: SourceCopy) -> str:
        """Returns why it ended, as for `Ended.cause`."""
        start_logging(order.logs)
        disable_grpc_fork_hooks()
        os.environ.update(_NO_GPUS)
        os.environ.pop("RAY_AUTH_TOKEN", None)  # environments inherit ours, and the model's commands run in them
        assignment = replace(order.assignment, source=copy.open())
        if not asyncio.run(_reaches_broker(assignment)):
            named = ", and that the TLS certificate names" if assignment.credentials.ca else ""
            return (
                f"could not reach the broker at {assignment.broker} from node {assignment.host}. "
                f"Give --advertise an address that every node can reach{named}"
            )
        try:
            with self_cleaning(state_home() / f"ray-workers-on-{socket.gethostname()}", assignment.id) as scratch:
                run_worker(assignment, scratch, order.drain_timeout)
        except BrokerError as error:
            return f"ended: {error}".removesuffix(".")
        return "ended"


async def _reaches_broker(assignment: Assignment) -> bool:
    """The broker is known to be up, so a wrong address need not be waited out as an absent broker would be."""
    async with dial(assignment.broker, assignment.credentials) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check  # type: ignore[attr-defined]
        try:
            await check(
                health_pb2.HealthCheckRequest(), metadata=assignment.credentials.metadata, timeout=_REACH_TIMEOUT
            )
        except grpc.aio.AioRpcError:
            return False
    return True
