"""What a person sees in a real browser. The real page is served from a thread, with the statuses of model worlds."""

import asyncio
import contextlib
import threading
import time
from urllib.parse import parse_qs, urlsplit

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait

from broker.journal.writer import Journal
from broker.monitor import web
from broker.monitor.trouble import Condition
from broker.settings.options import BrokerOptions
from examples.ports import free_port
from tests.core.model.world import ready_world
from tests.monitor.browser import chromium, is_whole, resize
from tests.monitor.scenes import many_bundles, mask, score, seeded, status_of, wait
from tests.monitor.watching import HTML_NAME, HTML_REASON
from tests.stack import PATIENCE

WIDE = (1280, 720)
NARROW = (390, 800)
CAUSE = "PermissionError: the ledger is read-only"
TRACEBACK = "\n".join([*["  File verify.py, in score"] * 20, CAUSE, *["  while handling another"] * 20, HTML_REASON])


class Page:
    def __init__(self, browser):
        self.browser = browser
        self.address = f"127.0.0.1:{free_port()}"
        self.status = status_of(ready_world())
        self.is_allowed = True

    def open(self, world, size=WIDE):
        resize(self.browser, *size)
        self.browser.get(f"http://{self.address}/")
        self.show(world)

    def show(self, world):
        """Returns once the page has drawn it, which it tells by a new count of slots across bundles."""
        status = status_of(world)
        status.total_capacity = self.status.total_capacity + 1
        self.status = status
        self.until_shown(f" {status.total_capacity} slots across bundles")

    def until_shown(self, words):
        WebDriverWait(self.browser, PATIENCE, 0.02).until(
            lambda _: words in self.run("return document.body.innerText"), words
        )

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def is_in_sight(self, element):
        """Its middle is in the window, and nothing covers it."""
        script = """const box = arguments[0].getBoundingClientRect();
            return arguments[0].contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2))"""
        return self.run(script, element)


@contextlib.contextmanager
def serving(page):
    serves = threading.Event()
    loop = asyncio.new_event_loop()
    stop = asyncio.Event()

    async def serve():
        gates = web.Gates(status=lambda _: page.is_allowed, journal=lambda _: False, has_admin_token=True)
        async with web.web_page(page.address, lambda: page.status, Journal(None, 0, 0), gates, BrokerOptions()):
            serves.set()
            await stop.wait()

    thread = threading.Thread(target=loop.run_until_complete, args=[serve()])
    thread.start()
    try:
        assert serves.wait(PATIENCE)
        yield
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
        loop.close()


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as driver:
        yield driver


@pytest.fixture
def page(browser, monkeypatch):
    monkeypatch.setattr(web, "INTERVAL", 0.1)
    opened = Page(browser)
    with serving(opened):
        yield opened
        browser.get("about:blank")


def target_of(link):
    address = urlsplit(link.get_dom_attribute("href"))
    return address.path, parse_qs(address.query)


def colour_of(element):
    red, green, blue, *_ = map(float, element.value_of_css_property("color")[5:-1].split(","))
    return "green" if green > max(red, blue) else "red" if red > 2 * green else "another"


@pytest.mark.parametrize(("count", "size"), [(10, WIDE), (100, WIDE), (10, NARROW)])
def test_the_one_failing_bundle_and_its_reason_are_on_the_first_screen_and_the_others_look_healthy(page, count, size):
    world, _ = many_bundles(count, failing="bundle-7")
    page.open(world, size)
    first, second, *_ = page.all(".ranking li")
    assert "bundle-7" in first.text and page.is_in_sight(first)
    assert [colour_of(row.find_element("css selector", ".badge")) for row in (first, second)] == ["red", "green"]
    assert len(page.all(".ranking .healthy")) == count - 1
    reason = page.find(".banner .reason")
    assert reason.text == "KeyError: 'total'" and page.is_in_sight(reason)

    second.find_element("link text", "bundle-0").click()
    page.until_shown("The pool keeps up")
    assert [banner.get_dom_attribute("class") for banner in page.all(".banner")] == ["note banner healthy"]


def test_trouble_comes_before_advice_and_incidents_have_their_times(page):
    world = ready_world(capacity=4, replay=True)
    score(world, 4)
    mask(world, 1)
    seeded(world, 8)
    world.kill_worker(world.workers[0])
    world.add_worker()
    wait(world, 3)
    page.open(world)
    beginnings = ["Masked: 1 of the last 5 episodes (20%)", "Lost 1 worker, 3s ago, and replayed 4", "Too few slots"]
    for banner, beginning in zip(page.all(".banner"), beginnings, strict=True):
        assert banner.text.startswith(beginning)
    page.browser.execute_cdp_cmd("Emulation.setTimezoneOverride", {"timezoneId": "Pacific/Chatham"})
    page.open(world)
    lost_at = time.strftime("%H:%M:%S %Z", time.localtime(page.status.at - 3))
    page.until_shown(f"{lost_at} main: 1 worker lost, 3s ago")


def test_a_mask_leads_to_its_episode_and_a_bundle_to_its_tasks_whatever_their_names(page):
    name = f"a&b=c#d?é/+ {HTML_NAME}"
    world = ready_world(bundles=("other", name))
    [rollout] = mask(world, 1, HTML_REASON, bundle=name)
    page.open(world)
    links = page.browser.find_elements("link text", "transcript")
    assert [target_of(link) for link in links] == [("episode", {"id": [rollout.id]})] * 2
    links = page.browser.find_elements("link text", "tasks")
    assert [target_of(link) for link in links] == [("tasks", {"bundle": [each]}) for each in (name, "other", name)]
    for chosen in ("other", name):
        page.browser.find_element("link text", chosen).click()
        page.until_shown(f"Workers of {chosen}")
    assert page.all("main :is(img, script, b)") == []


def test_a_long_reason_can_be_opened_and_stays_open(page):
    world = ready_world()
    mask(world, 1, TRACEBACK)
    page.open(world)
    assert CAUSE not in page.find("body").text
    page.find(".banner summary").send_keys(Keys.ENTER)
    mask(world, 1, TRACEBACK)
    page.show(world)
    assert page.find(".banner pre").text == TRACEBACK


def test_a_narrow_window_has_whole_names_and_keeps_its_scrolling_and_focus(page):
    world = ready_world(bundles=("main", "second"))
    job = "grpo-qwen3-8b-nightly"
    score(world, 4, job=job)
    mask(world, 1, "x" * 500, job=job)
    page.open(world, NARROW)
    assert page.run("return document.documentElement.scrollWidth") <= NARROW[0]
    name = page.find("td .name")
    assert name.text == job and name.size["height"] < 25
    assert page.run("return arguments[0].scrollWidth <= arguments[0].clientWidth", name)

    table = page.all(".table")[1]
    link = page.find(".ranking li[data-key=second] a")
    page.run("location.hash = 'bundle=main'; arguments[0].focus(); arguments[1].scrollLeft = 60", link, table)
    page.run("scrollTo(0, 700)")
    mask(world, 4, bundle="second")
    page.show(world)
    assert "second" in page.find(".ranking li").text
    assert page.browser.switch_to.active_element == link
    assert table.get_property("scrollLeft") == 60 and page.run("return scrollY") >= 600


@pytest.mark.parametrize("size", [WIDE, NARROW])
def test_names_that_differ_only_at_their_ends_are_whole_and_the_queue_leads(page, size):
    names = [f"grpo-qwen3-32b-instruct-2026-12-31-lr1e-6-seed{number}" for number in (1, 2)]
    world = ready_world(bundles=names, capacity=1)
    for job in names:
        seeded(world, 3, job=job, bundle=names[0])
    page.open(world, size)
    shown = [each for each in page.all(".name") if each.text in names]
    assert len(shown) == 6 and all(is_whole(page.browser, each) for each in shown)
    queued = page.all("th")[1]
    assert queued.text == "queued" and is_whole(page.browser, queued)


def test_an_unknown_bundle_in_the_address_is_said_to_be_so(page):
    page.open(ready_world())
    page.run("location.hash = 'bundle=<b>typo'")
    page.until_shown('There is no bundle "<b>typo".')
    assert page.all("#bundle") == []
    page.browser.find_element("link text", "main").click()
    page.until_shown("Workers of main")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_badge_has_a_contrast_of_4_5(page, scheme):
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    page.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    page.open(ready_world())
    script = """const badge = document.querySelector(".badge");
        badge.className = `badge ${arguments[0]}`;
        const pen = new OffscreenCanvas(1, 1).getContext("2d");
        return ["color", "backgroundColor"].map((name) => {
            pen.fillStyle = getComputedStyle(badge)[name];
            pen.fillRect(0, 0, 1, 1);
            return [...pen.getImageData(0, 0, 1, 1).data].slice(0, 3);
        })"""
    for condition in Condition:
        darker, lighter = sorted(map(luminance, page.run(script, condition)))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, condition
    page.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": []})


def luminance(colour):
    linear = (value / 255 / 12.92 if value <= 10 else ((value / 255 + 0.055) / 1.055) ** 2.4 for value in colour)
    return sum(value * weight for value, weight in zip(linear, (0.2126, 0.7152, 0.0722), strict=True))


def test_a_page_that_is_not_up_to_date_says_why_wherever_one_is_looking(page):
    world = ready_world()
    page.open(world, NARROW)
    assert not page.find("#stale").is_displayed()
    last = page.all("td")[-1]
    page.run("arguments[0].scrollIntoView(); getSelection().selectAllChildren(arguments[0])", last)
    page.until_shown("Updates are paused while text is selected.")
    assert page.is_in_sight(page.find("#stale")) and not page.is_in_sight(page.find("h1"))
    page.run("getSelection().removeAllRanges()")
    page.show(world)
    assert not page.find("#stale").is_displayed()

    page.is_allowed = False
    page.until_shown("The broker refuses this page's token.")
    assert page.is_in_sight(page.find("#stale"))
