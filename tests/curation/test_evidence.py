"""A rollouts file and a journal tell the same of a task."""

import contextlib

import pytest

from broker.client.options import DialOptions
from broker.curation.evidence import BundlesEvidence, read_evidence
from broker.episodes import Task
from broker.journal.count import Count
from tests.curation.played import rollout, write
from tests.journal.filling import journal_of, rows_of

TASK = Task("train", 3, "t", digest="now")


@pytest.fixture(params=["a file", "a journal"])
def rewards_of(request, tmp_path):
    def read(*plays, others=()):
        """Each play is a reward, or None for a mask, and how it differs from one of `TASK`."""
        usual = {"bundle": "s", "split": "train", "digest": "now", "version": "v1"}
        plays = [(reward, usual | changes) for reward, changes in plays]
        if request.param == "a journal":
            origin = tmp_path
            with journal_of(origin, [rows_of("masked" if reward is None else reward, **how) for reward, how in plays]):
                pass
        else:
            fields = {"bundle": "server", "split": "split", "digest": "task_digest", "version": "broker_version"}
            lines = [rollout("t", reward, **{fields[name]: how[name] for name in how}) for reward, how in plays]
            origin = write(tmp_path / "rollouts.jsonl", lines)
        return BundlesEvidence(read_evidence(str(origin), DialOptions(), runner=None), ["s"], others).of(TASK)

    return read


@pytest.mark.parametrize(
    ("other", "found"),
    [
        ((0, {}), (3, pytest.approx(2 / 3), True)),
        ((None, {}), (2, 1, False)),
        ((1 - 1e-15, {}), (3, pytest.approx(1), False)),
        ((0, {"version": "v2"}), (3, pytest.approx(2 / 3), False)),
        ((0, {"digest": "before an edit"}), (2, 1, False)),
        ((0, {"split": "all"}), (3, pytest.approx(2 / 3), True)),
        ((0, {"digest": ""}), (3, pytest.approx(2 / 3), True)),
        ((0, {"digest": "", "split": ""}), (3, pytest.approx(2 / 3), True)),
        ((0, {"digest": "", "split": "eval"}), (2, 1, False)),
        ((0, {"bundle": "another"}), (2, 1, False)),
    ],
)
def test_only_this_tasks_scored_rollouts_count(rewards_of, other, found):
    assert rewards_of((1, {}), (1, {}), other) == found


def test_a_bundle_that_was_played_under_another_name_is_found_by_its_digests(rewards_of):
    plays = (1, {"bundle": "earlier"}), (0, {"bundle": "sibling"}), (0, {"bundle": "stranger", "digest": ""})
    assert rewards_of(*plays, others=["sibling"]) == (1, 1, False)


def test_a_journal_that_lost_its_last_events_is_read_with_a_warning(tmp_path, capsys):
    with journal_of(tmp_path, [rows_of(1)]) as store:
        kept = store.last_seq()
    with contextlib.closing(Count(tmp_path)) as count:
        count.write(kept + 3)
    [rewards] = read_evidence(str(tmp_path), DialOptions(), runner=None).values()
    assert rewards == (1, 1, False)
    assert "its last 3 events are missing" in capsys.readouterr().err
