import httpx
import pytest

from broker.episodes import EpisodeFailed, Kind, Output
from broker.sources import BadArguments
from broker.sources.forwarding.calls import raise_if_unreached, shallow_arguments

HTTPX_ERRORS = [name for name, each in vars(httpx).items() if httpx.HTTPError in getattr(each, "__mro__", ())]


@pytest.mark.parametrize("name", [*HTTPX_ERRORS, "ToolSessionError"])
def test_every_error_that_the_proxy_meets_on_its_way_loses_the_episode(name):
    with pytest.raises(EpisodeFailed, match=f'"add" failed: {name}: gone') as raised:
        raise_if_unreached("add", Output(f"error: {name}: gone", is_error=True))
    assert raised.value.failure.kind == Kind.LOST


@pytest.mark.parametrize(
    "output",
    [
        Output("error: ToolSessionError: tools/call failed: bad arguments", is_error=True),
        Output("error: ToolSessionError: tools/call: HTTP 413", is_error=True),
        Output("There is no job 'error: ReadError: '.", is_error=True),
        Output("error: ReadError: a line of the log that the model asked for"),
    ],
)
def test_a_live_environments_answer_goes_to_the_model(output):
    assert raise_if_unreached("add", output) is None


def test_arguments_may_nest_a_hundred_deep_and_no_deeper():
    def nested(depth):
        return b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"

    assert list(shallow_arguments(nested(100))) == ["a"]
    with pytest.raises(BadArguments, match="more than 100 deep"):
        shallow_arguments(nested(101))
