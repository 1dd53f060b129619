import json

import pytest

from broker.episodes import Output
from broker.sources.content import blocks_of, output_from_blocks


def test_text_blocks_are_joined_by_lines():
    blocks = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    assert output_from_blocks(blocks, is_error=True) == Output("one\ntwo", is_error=True)


@pytest.mark.parametrize(
    ("block", "text"),
    [
        ({"type": "image", "mimeType": "image/png", "data": "MTIzNDU="}, "[image: image/png, 5 bytes]"),
        ({"type": "audio", "mimeType": "audio/wav", "data": "MQ=="}, "[audio: audio/wav, 1 bytes]"),
        ({"type": "resource", "resource": {"uri": "file:///a", "blob": "MTIz"}}, "[resource: file:///a, 3 bytes]"),
        ({"type": "resource", "resource": {"uri": "file:///a", "text": "é"}}, "[resource: file:///a, 2 bytes]\né"),
        ({"type": "resource_link", "uri": "file:///a"}, "[resource_link: file:///a]"),
        ({"type": "text", "text": 7}, "[text]"),
        ({"odd": "\ud800"}, "[content]"),
    ],
)
def test_any_other_block_is_described_in_its_place_and_kept(block, text):
    blocks = [block, {"type": "text", "text": "after"}]
    output = output_from_blocks(blocks)
    assert output.text == f"{text}\nafter"
    assert json.loads(output.blocks) == blocks


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({"content": [], "structuredContent": {"é": 2**70}}, f'{{"é":{2**70}}}'),
        ({"structuredContent": {}}, "{}"),
        ({"content": [{"type": "image"}], "structured_content": {"width": 3}}, '[image]\n{"width":3}'),
        ({"content": [{"type": "text", "text": ""}], "structuredContent": {"result": ""}}, ""),
        ({"content": [], "structuredContent": None}, ""),
    ],
)
def test_structured_content_is_read_only_where_no_block_is_text(result, text):
    assert output_from_blocks(blocks_of(result)).text == text
