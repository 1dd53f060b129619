"""The commands read a row as the facade does."""

import json

import pytest

from broker.cli.check import _task_in
from broker.cli.rows import read_rows, read_tasks
from broker.episodes import BrokerError
from gym_facade.bodies import read_object


@pytest.fixture
def rows(tmp_path):
    return tmp_path / "rows.jsonl"


@pytest.mark.parametrize("odd", ["NaN", "-Infinity", "1e999", "9" * 400, r'"\ud800"'], ids=lambda odd: odd[:9])
def test_a_row_with_what_strict_json_lacks_reads_as_at_the_facade(rows, odd):
    rows.write_text(f'{{"split": "train", "index": 3, "odd": {odd}}}\n')

    [(_, row)] = read_rows(rows)

    assert row == read_object(rows.read_bytes()).fields
    assert row["odd"] in (None, "?")
    assert [(task.split, task.index) for task in read_tasks(rows)] == [("train", 3)]


def test_check_gives_a_source_a_long_integer_whole(rows):
    rows.write_text(json.dumps({"answer": 2**100 + 1}))

    assert json.loads(_task_in(rows, 0).row) == {"answer": 2**100 + 1}


@pytest.mark.parametrize(
    ("line", "cause"), [('{"a": NaN,}', "at column 1[01]"), ("[" * 100_000, "")], ids=["comma", "deep"]
)
def test_a_line_that_is_not_json_is_named(rows, line, cause):
    rows.write_text(f"{{}}\n{line}\n")

    with pytest.raises(BrokerError, match=f"rows.jsonl:2 is not JSON: .*{cause}"):
        list(read_rows(rows))
