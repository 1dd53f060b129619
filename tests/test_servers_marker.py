import subprocess

import pytest

from tests.servers_marker import starts_servers
from tests.stack import BIN, Rollout
from tests.upstreams import gym_server


def test_a_test_whose_fixture_can_start_servers_is_marked(stack, request):
    assert request.node.get_closest_marker("servers")


def indirectly():
    return [Upstreams() for _ in range(2)]


class Upstreams:
    def start(self):
        return lambda: gym_server("any")


def test_a_starter_is_found_behind_functions_and_classes():
    assert starts_servers(globals()["indirectly"])  # naming it outright would mark this test
    assert not starts_servers(Rollout)


def test_an_unmarked_test_cannot_start_our_servers():
    with pytest.raises(pytest.fail.Exception, match=r"needs @pytest\.mark\.servers"):
        subprocess.run([BIN / "episode-broker", "serve", "--help"])
