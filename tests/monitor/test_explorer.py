"""The journal's pages and curves, in process."""

import contextlib
import json
import sys
from html.parser import HTMLParser
from urllib.parse import parse_qsl, urlsplit

import pytest

from broker.journal.index import Index
from broker.monitor.explorer import EPISODES, REWARDS, TASKS, Question
from broker.monitor.explorer.process import answer
from tests.core.model.world import ready_world
from tests.journal.filling import journal_of, rows_of
from tests.monitor.scenes import bundle_of, score

NOON = 1_800_000_000


class Read(HTMLParser):
    """A page's rows, and its links in order."""

    def __init__(self, status, html):
        super().__init__()
        self.status, self.html = status, html
        self.rows, self.links = [], []
        self._open = set()
        self.feed(html)
        self.firsts = [row[0] for row in self.rows if row]

    def handle_starttag(self, tag, attributes):
        self._open.add(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag == "td":
            self.rows[-1].append("")
        elif tag == "a":
            self._target = dict(attributes)["href"]

    def handle_endtag(self, tag):
        self._open.discard(tag)

    def handle_data(self, text):
        if "td" in self._open:
            self.rows[-1][-1] += text
        if "a" in self._open:
            self.links.append((text, self._target))


class Site:
    def __init__(self, store):
        self.store, self.index = store, Index()

    def get(self, path, **query):
        return Read(*answer(Question(path, query, ["served"]), self.index, self.store))

    def follow(self, page, text, nth=0):
        target = urlsplit([to for each, to in page.links if each == text][nth])
        return self.get(f"/{target.path}", **dict(parse_qsl(target.query)))

    def curves(self):
        return json.loads(self.get(REWARDS, bundle="b").html)["curves"]

    def add(self, *episodes):
        rows = [row for episode in episodes for row in episode]
        self.store.append([each for row in rows for each in (row.episode, row.boundary, row.event.SerializeToString())])


@pytest.fixture
def site_of(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda episodes: Site(stack.enter_context(journal_of(tmp_path, episodes)))


def test_every_task_can_be_reached_page_by_page(site_of):
    site = site_of(rows_of(number % 2, f"t{number}") for number in range(548) for _ in range(2))
    pages = [site.get(TASKS, bundle="b", sort="task")]
    while "next" in dict(pages[-1].links):
        pages.append(site.follow(pages[-1], "next"))
    assert [name for page in pages for name in page.firsts] == [f"t{number}" for number in range(548)]
    for asked, page in (("99", -1), ("0", 0), ("x", 0), ("9" * 5000, -1)):
        assert site.get(TASKS, bundle="b", sort="task", page=asked).firsts == pages[page].firsts


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ({"job": "eval"}, ["Beta"]),
        ({"version": "new"}, ["gamma"]),
        ({"split": "test"}, ["delta"]),
        ({"search": " bET "}, ["Beta"]),
        ({"since": "2027-01-15T08:00:15+00:00", "until": "2027-01-15T08:00:25+00:00"}, ["gamma"]),
        ({"job": "eval", "version": "new"}, []),
        ({}, ["alpha", "Beta", "gamma", "delta"]),
    ],
)
def test_tasks_are_filtered(site_of, query, found):
    played = [("alpha", {}), ("Beta", {"job": "eval"}), ("gamma", {"version": "new"}), ("delta", {"split": "test"})]
    episodes = [rows_of(number, task, at=NOON + 10 * number, **more) for number, (task, more) in enumerate(played)]
    site = site_of([*episodes, rows_of(0, "other", bundle="c", at=NOON + 60)])
    assert site.get(TASKS, bundle="b", **query).firsts == found


def test_a_heading_sorts_either_way_and_keeps_the_filters(site_of):
    site = site_of([rows_of(2, "a"), rows_of("broken", "b"), rows_of(-1, "c"), rows_of(9, "d", job="other")])
    rising = site.follow(site.get(TASKS, bundle="b", job="j"), "mean")
    assert (rising.firsts, site.follow(rising, "mean ↑").firsts) == (["c", "a", "b"], ["a", "c", "b"])


def test_an_id_in_two_splits_leads_to_its_own_episodes_and_back(site_of):
    episodes = [rows_of(0, "same", split="train"), rows_of(1, "same", split="eval")]
    site = site_of(episodes)
    for nth, [first, _] in enumerate(episodes):
        listed = site.follow(site.get(TASKS, bundle="b"), "same", nth)
        assert listed.firsts == [first.episode] and f"plays 1, mean {nth}" in listed.html
        transcript = site.follow(listed, first.episode)
        assert dict(transcript.links)["status"] == "./#bundle=b"
        assert site.follow(transcript, f"same, {('train', 'eval')[nth]}[0]").firsts == [first.episode]


def test_episodes_are_chosen_by_their_verdict(site_of):
    episodes = [rows_of(1), rows_of(None), rows_of("one", kind="lost"), rows_of("two"), rows_of("three", kind="lost")]
    site = site_of(episodes)
    for verdict, numbers in {"scored": [0], "open": [1], "lost": [4, 2], "masked": [4, 3, 2], "other": []}.items():
        assert site.get(EPISODES, verdict=verdict).firsts == [episodes[number][0].episode for number in numbers]


@pytest.mark.parametrize("path", [TASKS, EPISODES])
def test_an_unknown_bundle_or_time_is_said_to_be_so(site_of, path):
    site = site_of([rows_of(1)])
    assert [site.get(path, bundle=name).status for name in ("b", "served", "typo")] == [200, 200, 404]
    assert 'no bundle "&lt;b&gt;"' in site.get(path, bundle="<b>").html
    for time in ("yesterday", "0001-01-01"):
        refused = site.get(path, since=time)
        assert refused.status == 400 and f'since is "{time}"' in refused.html


def test_a_curve_rises_and_falls_at_a_reload_with_a_mean_for_each_version(site_of):
    rising = [rows_of(number / 1000, version="old") for number in range(1000)]
    noise = [rows_of("masked", version="old"), rows_of(9, version="old", probe=True), rows_of(9, bundle="c")]
    after = [rows_of(0.25, version="new", split=split) for split in ["train"] * 992 + ["eval"] * 8]
    other, ours = site_of([*rising, *noise, *after, rows_of(5, job="later")]).curves()
    assert (other["job"], ours["job"], ours["scored"]) == ("later", "j", 2000)
    old, new = ours["stretches"]
    assert [(each["version"], each["start"], each["mean"]) for each in (old, new)] == [
        ("old", 0, pytest.approx(0.4995)),
        ("new", 1000, 0.25),
    ]
    assert old["points"]["train"] == [[start + 10, pytest.approx((start + 9.5) / 1000)] for start in range(0, 1000, 20)]
    assert new["points"]["eval"] == [[1990, 0.25]]


def test_the_largest_rewards_make_a_finite_curve(site_of):
    [curve] = site_of([rows_of(sys.float_info.max)] * 3).curves()
    assert curve["stretches"][0]["mean"] == sys.float_info.max


def test_the_index_follows_late_ends_and_forgets_with_the_journal(site_of):
    seed, end = rows_of(1, "slow", age=100)
    site = site_of([[seed]])
    assert site.get(TASKS).firsts == []
    site.add([end], *(rows_of(0, f"old-{number}", age=100) for number in range(3)))
    assert len(site.get(TASKS).firsts) == 4
    site.add(rows_of(0, "new"))
    assert site.store.prune(2**30, cutoff=seed.event.at + 50, keep_from=3)
    assert site.get(TASKS).firsts == ["new", "old-0", "old-1", "old-2"]
    assert site.store.prune(2**30, cutoff=seed.event.at + 50, keep_from=2**30)
    assert (site.get(TASKS).firsts, len(site.index.subjects)) == (["new"], 1)


def test_the_status_has_the_recent_mean_beside_the_whole_runs():
    world = ready_world(capacity=200)
    low = score(world, 180, plan=[1])[0].verdict.reward
    high = score(world, 20, plan=[1, 2, 3])[0].verdict.reward
    usage = bundle_of(world).usage
    assert low != high and (usage.recent_reward, usage.mean_reward) == pytest.approx((high, 0.9 * low + 0.1 * high))
