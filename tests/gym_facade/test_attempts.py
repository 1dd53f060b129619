import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.episodes import MAX_NAME_LENGTH, Attempt
from broker.rows.row import Row
from broker.wire import codec
from gym_facade.bodies import read_object


def attempt_of(group="g", sibling=3, number=1):
    """Through JSON, which is where a huge number or a lone surrogate loses its identity."""
    row = {"_ng_group_id": group, "_ng_rollout_index": sibling, "_ng_group_attempt": number}
    return Row(*read_object(json.dumps(row).encode())).attempt


def test_a_stamp_reads_the_same_after_a_data_frame_retyped_it():
    assert attempt_of() == attempt_of(sibling=3.0, number="1") == Attempt('"g"', 3, 1)
    assert attempt_of(group=7) == attempt_of(group=7.0) == Attempt("7", 3, 1)


def test_a_row_that_names_no_attempt_is_the_first():
    assert attempt_of(number=None) == Row({"_ng_group_id": "g", "_ng_rollout_index": 3}).attempt == attempt_of(number=0)


@pytest.mark.parametrize("odd", [-1, 1.5, 2**64, "x", "", "9" * 5000, True, [0], {}], ids=lambda odd: repr(odd)[:20])
def test_a_count_that_cannot_be_read_exactly_gives_no_attempt(odd):
    assert attempt_of(sibling=odd) is None
    assert attempt_of(number=odd) is None


def test_there_is_no_attempt_without_a_group_or_a_sibling():
    assert [attempt_of(group=group) for group in (None, "", " ", True, [], float("nan"))] == [None] * 6
    assert attempt_of(sibling=None) is None


NEAR_TWINS = [7, "7", -7, 2**53, 2**53 + 1, 2**70, 2**70 + 1, "a\ud800", "a\ud801", "x" * 9000, "x" * 9001, "g", "g "]


def test_groups_that_differ_by_a_hair_stay_apart():
    attempts = [attempt for group in NEAR_TWINS if (attempt := attempt_of(group=group))]
    assert len(set(attempts)) == len(attempts) == 9


ANYTHING = st.sampled_from([None, True, [], *NEAR_TWINS]) | st.integers() | st.floats() | st.text(max_size=4)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(ANYTHING, ANYTHING, ANYTHING)
def test_whatever_is_read_fits_the_wire(group, sibling, number):
    if attempt := attempt_of(group, sibling, number):
        encoded = codec.encode_attempt(attempt)
        assert Attempt(encoded.group, encoded.sibling, encoded.number) == attempt
        assert len(attempt.group) <= MAX_NAME_LENGTH
