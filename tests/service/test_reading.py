import threading

import pytest

from broker.episodes import BrokerError
from broker.service.reading import read_aside


async def test_a_read_that_never_returns_is_given_up():
    released = threading.Event()
    with pytest.raises(BrokerError, match="reading the config took over"):
        await read_aside(released.wait, "the config", timeout=0.01)
    released.set()


async def test_an_error_that_nobody_foresaw_is_a_refusal_with_its_cause():
    with pytest.raises(BrokerError, match="cannot read the config: ZeroDivisionError"):
        await read_aside(lambda: 1 / 0, "the config", timeout=600)
