"""A trainer that starts many episodes, makes one call in each, and thinks until it is killed."""

import argparse
import asyncio
import contextlib

from broker.client import Client
from broker.client.options import DialOptions
from broker.console.options import add_flags, read_options
from broker.episodes import EpisodeFailed

JOB = "doomed"
EPISODES = 100


async def play(client):
    async with client.play(split="all") as episode:
        with contextlib.suppress(EpisodeFailed):  # the run's other faults reach this job too
            await episode.call("read")
            print("playing", flush=True)
            await asyncio.Event().wait()


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser, DialOptions)
    options = read_options(DialOptions, parser.parse_args())
    async with Client(options.broker, job=JOB, credentials=options.credentials()) as client:
        await asyncio.gather(*(play(client) for _ in range(EPISODES)))


if __name__ == "__main__":
    asyncio.run(main())
