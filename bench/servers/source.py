"""(d) The tally as a source of the broker's: `python:bench.servers.source:Tallies`."""

from bench.servers.tally import SPLITS, TASKS, TOOL, Tally
from broker.episodes import Catalog, Output, Task, Tool, Verdict
from broker.sources import Episode, Source, parse_arguments


class Tallies(Source):
    async def open(self):
        return Catalog([Task(split, i, f"tally-{i}", "Add.", turns=1) for split in SPLITS for i in range(TASKS)])

    async def start(self, task):
        tally = Tally(task.split, task.index)
        await tally.deploy()
        return TallyEpisode(tally)


class TallyEpisode(Episode):
    tools = (Tool(TOOL),)

    def __init__(self, tally):
        self._tally = tally

    async def call(self, tool, arguments):
        return Output(await self._tally.add(**parse_arguments(arguments)))

    async def score(self, answer):
        return Verdict(self._tally.reward)

    async def close(self):
        self._tally.close()
