"""A small Python source that keeps every rule, for tests to break one at a time."""

from broker.episodes import Catalog, Output, Task, Tool, Verdict
from broker.sources import BadArguments, Episode, Source, parse_arguments

ADD = Tool("add", "Adds.", {"type": "object", "properties": {"amount": {"type": "integer"}}, "required": ["amount"]})


class TallyEpisode(Episode):
    tools = (ADD,)

    def __init__(self, source):
        self.source = source
        self.total = 0

    async def call(self, tool, arguments):
        amount = parse_arguments(arguments).get("amount")
        if not isinstance(amount, int):
            raise BadArguments("amount must be an integer.")
        self.total += amount
        return Output(str(self.total))

    async def score(self, answer):
        return Verdict(self.total / 2, {"half": self.total / 2})

    async def close(self):
        self.source.open_episodes -= 1


class Tally(Source):
    def __init__(self, episode=TallyEpisode):
        self.episode = episode
        self.open_episodes = 0
        self.closed = False

    async def open(self):
        return Catalog([Task("train", 0, "first"), Task("train", 1, "second"), Task("test", 0, "third")])

    async def start(self, task):
        self.open_episodes += 1
        return self.episode(self)

    async def close(self):
        self.closed = True


def tally_with(**overrides):
    """A `Tally` whose episodes have these attributes instead."""
    return Tally(type("Changed", (TallyEpisode,), overrides))


def returning(value):
    async def method(self, *_):
        return value

    return method
