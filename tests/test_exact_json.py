import json

import pytest

from broker.parsing import exact_json
from broker.sources import BadArguments, parse_arguments

LONG = "9" * 30


@pytest.mark.parametrize("number", [2**63, 2**64, -(2**63) - 1, 2**100 + 1, 10**400], ids=int.bit_length)
def test_an_integer_of_any_size_is_read_and_written_whole(number):
    arguments = {"numbers": [number, 0.1, True], "text": f"\u00e9{LONG}"}
    read = parse_arguments(json.dumps(arguments).encode())
    assert (read, type(read["numbers"][0])) == (arguments, int)
    assert json.loads(exact_json.dumps(read)) == arguments


@pytest.mark.parametrize("place", ["%s", "-%s", "[%s]", "[0,%s]", '{"n":%s}', "[\t%s]", "[\n%s]", "[\r%s]", "[ %s]"])
def test_a_long_integer_is_noticed_wherever_it_stands(place):
    text = place % LONG
    assert exact_json.loads(text.encode()) == json.loads(text)


@pytest.mark.parametrize(
    "value",
    ["NaN", '"\\ud800"', "1e999", "9" * 400 + ".0", "9" * 5000, "0" + LONG, "[" * 5000 + "]" * 5000],
    ids=lambda value: value[:8],
)
def test_a_long_integer_lets_nothing_else_past_the_parser(value):
    with pytest.raises(BadArguments, match="not valid JSON"):
        parse_arguments(f'{{"long": {LONG}, "value": {value}}}'.encode())
