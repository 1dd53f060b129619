"""Play episodes without HTTP.

async with Client("cpu-host:7400", job="eval") as client:
    async with client.play("workshop", "all", 0) as episode:
        output = await episode.call("list_jobs", {})
        verdict = await episode.verify("Done.")
"""

from broker.client.client import Client
from broker.client.episode import Episode
from broker.client.private import private_broker
from broker.wire.channel import BrokerAbsent, Credentials

__all__ = ["BrokerAbsent", "Client", "Credentials", "Episode", "private_broker"]
