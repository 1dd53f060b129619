import json

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.rows.messages import last_reply
from gym_facade.bodies import ITEM_FIELDS, read_object, read_verify
from gym_facade.transcript import read_calls, tool_outputs
from tests.counting import row
from tests.stack import response

PADDING = {"_padding": "x" * 40_000}
names = st.sampled_from([*sorted(ITEM_FIELDS), "text", "a\0b", "response"])
leaves = st.sampled_from(
    [None, 1.5, float("nan"), 2**70, 10**400, "message", "assistant", "close_session", "function_call", "\ud800é\0"]
)
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4))


def what_is_read(body):
    transcript = body.fields["response"]
    read = [last_reply, tool_outputs, read_calls]
    found = [each(transcript) for each in read] if isinstance(transcript, dict) else []
    return found, body.fields | {"response": None}, orjson.loads(body.json)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(extra=st.dictionaries(names, values, max_size=2), items=st.lists(values, max_size=3) | values)
def test_skimming_reads_what_a_full_parse_reads(extra, items):
    body = json.dumps(row() | PADDING | {"response": {"output": items}} | extra).encode()
    assert what_is_read(read_verify(body)) == what_is_read(read_object(body))


@pytest.mark.parametrize(("start", "skimmed"), [(b"", True), (b"\xef\xbb\xbf", False)])
def test_token_ids_are_not_built(start, skimmed):
    transcript = response("The answer.")
    transcript["output"][0]["generation_token_ids"] = list(range(20_000))
    body = read_verify(start + orjson.dumps(row() | {"response": transcript}))
    assert last_reply(body.fields["response"]) == "The answer."
    assert ("generation_token_ids" not in body.fields["response"]["output"][0]) == skimmed
    assert orjson.loads(body.json)["response"] == transcript
