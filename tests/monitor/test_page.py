import json
import signal
from urllib.parse import urlsplit

import pytest

from broker.client import Client, Credentials
from tests.monitor.browser import chromium
from tests.monitor.watching import HTML_NAME, HTML_REASON, break_an_episode, broker_with_page, config_for
from tests.stack import until


@pytest.fixture
def browser(tmp_path):
    with chromium(tmp_path / "profile") as driver:
        yield driver


def hosts_asked_by(browser, page):
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    sent = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
    return {urlsplit(each["request"]["url"]).netloc.rpartition("@")[2] for each in sent if page in each["documentURL"]}


async def test_the_page_shows_a_live_run_with_html_as_text_and_asks_nobody_else(stack, browser):
    config, token = config_for(stack, HTML_NAME), {"EPISODE_BROKER_TOKEN": "secret"}
    broker = await broker_with_page(stack, config, "--capacity=1", source=None, env=token)
    address = urlsplit(broker.page).netloc

    def text():
        return browser.execute_script("return document.body?.innerText ?? ''")

    def height_of(area):
        return browser.execute_script(f"return document.querySelector('polygon.{area}').getBBox().height")

    browser.get(broker.page)
    assert "slots" not in text() and browser.title != "episode-broker"
    browser.get_log("browser")

    browser.get(f"http://anyone:secret@{address}/")
    await until(lambda: "slots in use" in text())
    assert height_of("queued") == height_of("masked") == 0
    async with Client(broker.address, job="<i>job</i>", credentials=Credentials("secret")) as client:
        for _ in range(2):
            async with client.play(split="all") as episode:
                await episode.verify()
        await break_an_episode(client, HTML_REASON)
        async with client.play(split="all"), client.play(split="all"):
            await until(lambda: "Too few slots: 1 queued" in text())
            shown = text()
            assert all(height_of(area) > 0 for area in ("active", "queued", "masked"))

    for words in (
        HTML_NAME,
        HTML_REASON,
        "<i>job</i>",
        "1 of 1 slots in use",
        "1 of the last 3 episodes (33%)",
        "ready",
    ):
        assert words in shown
    assert browser.title == "episode-broker"
    assert browser.execute_script("return document.querySelectorAll('main :is(img, script, b, td i)').length") == 0
    assert hosts_asked_by(browser, address) == {address}
    assert browser.get_log("browser") == []

    broker.signal(signal.SIGINT)
    await until(lambda: "The broker does not answer" in text())
    await broker.ended()
    broker.start(f"--web={address}", "--capacity=7")
    await until(lambda: "0 of 7 slots in use" in text() and "does not answer" not in text())

    broker.signal(signal.SIGINT)
    await broker.ended()
    (stack.folder / "token").write_text("rotated")
    broker.start(f"--web={address}", f"--token-file={stack.folder / 'token'}")
    await until(lambda: "The broker refuses this page's token" in text())
    assert "does not answer" not in text()
