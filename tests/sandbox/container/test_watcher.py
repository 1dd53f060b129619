"""A look at a sandbox's memory takes a while, and much may happen during it."""

import json
import os

import pytest

from broker.sandbox.container.inside import WATCHED, watcher

SHARED = 60
"""By all its processes, and just within its limit."""


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    (tmp_path / WATCHED).write_text(json.dumps({"pid": os.getpid(), "memory": 64, "disk": 1}))
    sandbox = watcher._Sandbox(tmp_path)
    sandbox.processes = list(range(8))
    monkeypatch.setattr(watcher, "resident", lambda _: (SHARED, SHARED))
    monkeypatch.setattr(sandbox, "_kill", lambda *_: pytest.fail("it killed a process"))
    yield sandbox
    os.close(sandbox.namespace)


def test_usage_never_shows_shared_pages_more_than_once(sandbox, monkeypatch):
    shown = []
    monkeypatch.setattr(watcher, "share_of_memory", lambda _: shown.append(sandbox.memory) or SHARED / 8)
    sandbox.check_memory()
    assert (max(shown), sandbox.memory) == (0, SHARED)


def test_forks_that_end_during_a_look_cost_no_process_its_life(sandbox, monkeypatch):
    alive = set(sandbox.processes)

    def share_before_it_ends(pid):
        share = SHARED / len(alive) if pid in alive else 0
        if len(alive) > 1:
            alive.discard(pid)
        return share

    monkeypatch.setattr(watcher, "share_of_memory", share_before_it_ends)
    sandbox.check_memory()
    assert sandbox.memory == SHARED
