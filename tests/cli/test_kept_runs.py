"""Which of the journals that exported servers have left are kept."""

import os

from broker.cli.kept_runs import KEPT_AGE, KEPT_BYTES, forget_oldest

NOW = 2e9
HOUR = 3600
DAY = 24 * HOUR


def left_of(runs, **ages_and_sizes):
    for name, (age, size) in ages_and_sizes.items():
        (runs / name).mkdir()
        (runs / name / "journal.sqlite").touch()
        os.truncate(runs / name / "journal.sqlite", size)  # which takes no room
        os.utime(runs / name, (NOW - age, NOW - age))
    forget_oldest(runs, NOW)
    return {path.name for path in runs.iterdir()}


def test_a_run_is_kept_until_it_is_old(tmp_path):
    assert left_of(tmp_path, young=(KEPT_AGE - DAY, 1), old=(KEPT_AGE + DAY, 1)) == {"young"}


def test_the_oldest_runs_go_when_together_they_are_too_large(tmp_path):
    half = KEPT_BYTES // 2
    assert left_of(tmp_path, c=(2 * DAY, half), a=(3 * DAY, half), b=(4 * DAY, 1)) == {"c", "a"}


def test_a_run_that_may_be_going_on_elsewhere_is_kept_whatever_the_size(tmp_path):
    assert left_of(tmp_path, here=(0, KEPT_BYTES), elsewhere=(2 * HOUR, KEPT_BYTES)) == {"here", "elsewhere"}


def test_a_stray_file_is_left_alone(tmp_path):
    (tmp_path / "notes").touch()
    assert left_of(tmp_path, old=(2 * KEPT_AGE, 1)) == {"notes"}
