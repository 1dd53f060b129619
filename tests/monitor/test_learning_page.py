"""The chart of rewards and the pages of tasks, of a real broker in a real browser."""

import asyncio
import signal
from urllib.parse import urlsplit

import pytest
from selenium.webdriver import Keys

from broker.client import Client
from tests.journal.filling import journal_of, rows_of
from tests.monitor.browser import chromium, is_whole, resize
from tests.monitor.watching import HTML_NAME, broker_with_page
from tests.stack import until

LONG = "grpo-qwen3-32b-instruct-2026-12-31-lr1e-6-seed"
PAYS = """
from broker.sources import Environment

class Pays(Environment):
    tasks = [{{"prompt": "Say a number."}}]

    def score(self, reply):
        return float(reply) * {}
"""


@pytest.fixture(params=[390, 1280])
def browser(request, tmp_path):
    with chromium(tmp_path / "profile") as driver:
        resize(driver, request.param)
        yield driver
        assert driver.execute_script("return document.documentElement.scrollWidth") <= request.param


def text_of(browser):
    return browser.execute_script("return document.body?.innerText ?? ''")


async def test_the_chart_spans_a_reload_and_a_restart(stack, browser):
    source = stack.folder / "own/pays.py"
    source.parent.mkdir()
    source.write_text(PAYS.format(1))
    broker = await broker_with_page(stack, "--capacity=80", source=source)

    async def play(reward, count, job=f"{LONG}1"):
        async def rollout():
            async with client.play(split="train") as episode:
                return (await episode.verify(str(reward))).version

        async with Client(broker.address, job=job) as client:
            return (await asyncio.gather(*(rollout() for _ in range(count))))[0]

    await play(0.1, 40)
    old = await play(0.9, 40)
    browser.get(broker.page)
    await until(lambda: f"{old}: mean 0.5 of 80" in text_of(browser))
    source.write_text(PAYS.format(0.25))
    await Client(broker.address).reload()
    new = await play(1, 40)
    broker.signal(signal.SIGINT)
    await broker.ended()
    await broker.start(f"--web={urlsplit(broker.page).netloc}").listening()
    await play(1, 8, job=f"{LONG}2")
    await play(1, 8, job=HTML_NAME)
    await play(1, 40)
    await until(lambda: f"{new}: mean 0.25 of 80" in text_of(browser))

    charts = browser.find_elements("css selector", ".curve")
    titles = [chart.find_element("css selector", "h3") for chart in charts]
    assert [title.text for title in titles] == [f"Reward of {job}" for job in (f"{LONG}1", HTML_NAME, f"{LONG}2")]
    assert all(is_whole(browser, each) for each in (*titles, *charts))
    script = """const frame = arguments[0].querySelector("svg").getBoundingClientRect();
        return [...arguments[0].querySelectorAll("polyline, line.reload")].map((drawn) => {
            const box = drawn.getBoundingClientRect();
            const across = [box.left, box.right].map((x) => (x - frame.left) / frame.width);
            return [...across, ...[box.bottom, box.top].map((y) => (frame.bottom - y) / frame.height)];
        })"""
    drawn = [[0.5, 0.5, 0, 1], [0.025, 0.475, 0.1, 0.9], [0.525, 0.975, 0.25, 0.25]]
    assert browser.execute_script(script, charts[0]) == [pytest.approx(each, abs=0.02) for each in drawn]


async def test_one_of_10_000_tasks_is_found_by_sorting_paging_and_searching(stack, browser):
    folder = stack.folder / "kept"
    folder.mkdir()
    with journal_of(folder, (rows_of(number, f"{LONG}{number}") for number in range(10_000) for _ in range(2))):
        pass
    broker = await broker_with_page(stack, f"--state-dir={folder}")

    async def then(action, words):
        action()
        await until(
            lambda: words in text_of(browser) and browser.execute_script("return document.readyState") == "complete"
        )
        name, note = browser.find_elements("css selector", "tr:nth-child(2) td > span")[:2]
        assert is_whole(browser, name) and is_whole(browser, note)
        return name.text, note.text

    def click(link):
        return lambda: browser.find_element("partial link text", link).click()

    first = await then(lambda: browser.get(f"{broker.page}tasks?bundle=b"), "10,000 tasks: 10,000 always the same")
    assert first == (f"{LONG}0", "same reward")
    assert (await then(click("last"), "page 100 of 100"))[0] == f"{LONG}9900"
    await then(click("mean"), "mean ↑")
    assert (await then(click("mean"), "mean ↓"))[0] == f"{LONG}9999"
    search = browser.find_element("name", "search")
    assert (await then(lambda: search.send_keys("SEED777", Keys.ENTER), "11 tasks"))[0] == f"{LONG}7779"
    assert (await then(click("seed7771"), "2 episodes."))[1] == "7771"
    assert browser.get_log("browser") == []
