"""From the status page to a transcript, and who may go there."""

import signal
from urllib.parse import parse_qs, urlsplit

import psutil
import pytest

from broker.client import Client, Credentials
from tests.monitor.browser import chromium, resize
from tests.monitor.watching import HTML_NAME, HTML_REASON, break_an_episode, broker_with_page, config_for
from tests.stack import is_running, until

TOKENS = {"EPISODE_BROKER_TOKEN": "client", "EPISODE_BROKER_WORKER_TOKEN": "w", "EPISODE_BROKER_ADMIN_TOKEN": "admin"}


@pytest.mark.parametrize("width", [1280, 390])
async def test_links_lead_from_a_mask_and_from_a_bundle_to_transcripts_whose_text_stays_text(stack, width):
    name = f"a&b=c#d+ {HTML_NAME}"
    broker = await broker_with_page(stack, config_for(stack, name), source=None, env=TOKENS)
    async with Client(broker.address, job="<i>job</i>", credentials=Credentials("client")) as client:
        for _ in range(2):
            async with client.play(split="all", index=7) as episode:
                await episode.call("act", {"do": "echo", "text": f"{HTML_REASON}\n{'x' * 500}"})
                await episode.verify(HTML_NAME)
        masked = await break_an_episode(client, HTML_REASON)

    with chromium(stack.folder / "profile") as browser:
        resize(browser, width)

        async def follow(link, heading):
            (await until(lambda: browser.find_elements("partial link text", link)))[0].click()
            await until(lambda: browser.title.startswith(heading))
            assert (
                browser.find_elements("css selector", "main :is(img, script, td *:not(a, span), dd *:not(a), pre *)")
                == []
            )
            assert browser.execute_script("return document.documentElement.scrollWidth") <= width
            return " ".join(browser.find_element("css selector", "main").get_property("innerText").split())

        browser.get(f"http://anyone:admin@{urlsplit(broker.page).netloc}/")
        transcript = await follow("transcript", "Transcript")
        assert masked in transcript and "model increment({})" in transcript and "tool 1" in transcript
        assert f"masked episode_broker:environment_error: a tool call raised RuntimeError: {HTML_REASON}" in transcript

        await follow("status", "episode-broker")
        tasks = await follow("tasks", f"Tasks of {name}")
        assert "2 tasks: 1 always the same reward" in tasks and "count-7 same reward 0.07 0 2 0 all" in tasks
        assert (await follow("count-7", "Episodes of count-7")).count("0.07 <i>job</i>") == 2
        transcript = await follow(episode.id, "Transcript")
        assert f"tool {HTML_REASON} xxx" in transcript and f"model {HTML_NAME}" in transcript
        assert transcript.endswith("scored reward 0.07")
        assert episode.id in await follow("count-7", "Episodes of count-7")

        await follow("status", "episode-broker")
        assert parse_qs(urlsplit(browser.current_url).fragment) == {"bundle": [name]}
        masks = await follow("all of them", "Episodes")
        assert "1 episode." in masks and masked in masks
        assert browser.get_log("browser") == []


async def test_only_the_role_that_may_read_the_journal_opens_its_pages(stack, session):
    broker = await broker_with_page(stack, env=TOKENS)
    async with Client(broker.address, credentials=Credentials("client")) as client:
        episode = await break_an_episode(client, "a secret")

    async def get(path, token):
        async with session.get(broker.page + path, headers={"Authorization": f"Bearer {token}"}) as reply:
            return reply.status, "count-0" in await reply.text()

    for path in (f"episode?id={episode}", "episodes", "tasks"):
        found = [await get(path, token) for token in ("", "client", "w", "admin")]
        assert found == [(401, False)] * 3 + [(200, True)]
    for path in ("episode", "episode?id=", "episode?id=%ff%00", "episode?id=" + "0" * 32):
        assert await get(path, "admin") == (404, False)
    assert await get("tasks?bundle=%ed%a0%80%00", "admin") == (404, False)


async def test_with_no_admin_token_the_pages_say_what_to_set_and_a_client_still_has_the_chart(stack, session):
    broker = await broker_with_page(stack, env={"EPISODE_BROKER_TOKEN": "client"})
    async with session.get(f"{broker.page}tasks", headers={"Authorization": "Bearer client"}) as reply:
        assert (reply.status, "--admin-token-file" in await reply.text()) == (403, True)
        assert "WWW-Authenticate" not in reply.headers
    for token, status in (("client", 200), ("", 401)):
        async with session.get(f"{broker.page}rewards.json", headers={"Authorization": f"Bearer {token}"}) as reply:
            assert reply.status == status


async def test_the_process_behind_the_pages_is_replaced_and_ends_with_a_killed_broker(stack, session):
    broker = await broker_with_page(stack, "--workers=0")

    async def explorer():
        async with session.get(f"{broker.page}tasks") as reply:
            return reply.status == 200 and psutil.Process(broker.pid).children()

    [first] = await until(explorer)
    first.kill()
    [second] = await until(explorer)
    assert second != first and second.nice() >= 10
    broker.signal(signal.SIGKILL)
    await until(lambda: not is_running(second.pid))


async def test_without_a_journal_the_pages_say_so(stack, session):
    broker = await broker_with_page(stack, "--no-journal")
    async with session.get(f"{broker.page}tasks") as reply:
        assert (reply.status, "--no-journal" in await reply.text()) == (503, True)
