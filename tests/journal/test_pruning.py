"""What the journal forgets, and in which order."""

import sqlite3
import time

from tests.journal.filling import journal_of, rows_of

NO_EPISODE_IS_OPEN = 10**9
KB = "x" * 1000


def after_pruning(store, max_bytes=1 << 30, cutoff=0, keep_from=NO_EPISODE_IS_OPEN):
    """The rewards of the episodes that are left, and of those among them that have their output."""
    while store.prune(max_bytes, cutoff, keep_from):
        pass
    left = [entry for entry in store.entries(since=0) if entry.last]
    with_output = [entry for entry in left if store.timeline(entry.episode)[1].texts.output]
    return [sorted(int(entry.last.ended.reward) for entry in entries) for entries in (left, with_output)]


def bytes_in_use(store):
    db = sqlite3.connect(store.path)
    pages, free, size = (
        db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    db.close()
    return (pages - free) * size


def test_old_episodes_are_forgotten_with_their_transcripts(tmp_path):
    episodes = [rows_of(number, age=age, output=KB * 100) for number, age in enumerate([500, 400, 20, 10])]
    with journal_of(tmp_path, episodes) as store:
        assert after_pruning(store, cutoff=time.time() - 100) == [[2, 3], [2, 3]]
        assert bytes_in_use(store) < 250_000


def test_past_the_size_the_oldest_transcripts_go_before_any_episode(tmp_path):
    with journal_of(tmp_path, [rows_of(number, output=KB * 20) for number in range(500)]) as store:
        episodes, with_output = after_pruning(store, max_bytes=1_000_000)
        assert episodes == list(range(500))
        assert 30 < len(with_output) < 50 and with_output == episodes[-len(with_output) :]
        assert bytes_in_use(store) <= 1_000_000


def test_the_oldest_episodes_go_when_they_take_half_of_the_size(tmp_path):
    with journal_of(tmp_path, [rows_of(number, output=KB) for number in range(5000)]) as store:
        episodes, with_output = after_pruning(store, max_bytes=600_000)
        assert 500 < len(episodes) < 2000 and episodes == list(range(5000 - len(episodes), 5000))
        assert 200 < len(with_output) <= 300
        assert bytes_in_use(store) <= 600_000


def test_from_an_open_episodes_seed_on_only_transcripts_are_forgotten(tmp_path):
    with journal_of(tmp_path, [rows_of(number, age=500, output=KB) for number in range(4)]) as store:
        assert after_pruning(store, max_bytes=1, cutoff=time.time(), keep_from=4) == [[1, 2, 3], []]
