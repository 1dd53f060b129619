import contextlib
import json
import re

from tests.stack import ROOT

GUESS = ROOT / "broker/cli/starters/python/guess.py"


def from_the_manual(name):
    """The Python block whose first line names this file."""
    pages = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    [text] = re.findall(rf"(?s)```python\n(# episode-broker \w+ {name}.*?)```", pages)
    return text


@contextlib.asynccontextmanager
async def playing(source, index=0):
    episode = await source.start(source.catalog.tasks[index])
    try:
        yield episode
    finally:
        await episode.close()


async def call(episode, tool, /, **arguments):
    return (await episode.call(tool, json.dumps(arguments).encode())).text
