"""What the monitor's tests share: text that tries to be markup, a broker with a page, and a scrape."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from broker.episodes import EpisodeFailed
from tests import counting

HTML_NAME = "<img src=x onerror=\"document.title='owned'\">"
HTML_REASON = "</td><script>document.title='owned'</script><b>bold</b> &amp;"
ESCAPES = "\x1b[2J\x1b]0;owned\x07\x9b31m\r\n[red]not red[/red][/oops]:smile:"


def config_for(stack, bundle, more=""):
    path = stack.folder / "broker.toml"
    path.write_text(f'[bundles.{json.dumps(bundle)}]\nsource = "{counting.SOURCE}"\n{more}')
    return f"--config={path}"


async def broker_with_page(stack, *arguments, **options):
    broker = await stack.broker("--web=127.0.0.1:0", *arguments, **options)
    broker.page = re.search(r"the status page is at (\S+/)", broker.output)[1]
    return broker


async def break_an_episode(client, reason):
    """Returns its id."""
    async with client.play(split="all") as episode:
        await episode.call("increment")
        with pytest.raises(EpisodeFailed):
            await episode.call("act", {"do": "raise", "message": reason})
        return episode.id


class Scrape:
    def __init__(self, text):
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series with these labels, of which there must be one at least."""
        values = [s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        assert values, f"no {name} with {labels}"
        return sum(values)

    def values_of(self, label):
        return {sample.labels[label] for sample in self.samples if label in sample.labels}


async def scrape(session, url):
    async with session.get(f"{url.rstrip('/')}/metrics", headers={"Connection": "close"}) as reply:
        assert reply.status == 200
        return Scrape(await reply.text())
