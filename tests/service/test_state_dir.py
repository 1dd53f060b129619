"""Which state folder a broker takes by default, on hosts that share a home."""

import shutil
import socket

import pytest

from broker.service.state_dir import choose_default_state_dir, claim_state_dir, default_state_dir
from broker.settings.options import state_home
from broker.workers.scratch import Scratch

ADDRESS = "127.0.0.1:7400"


@pytest.fixture
def on(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def call(host, function):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        return function(ADDRESS)

    return call


@pytest.fixture
def unnamed(on):
    """As a broker made it when the folder was named for its address alone."""
    folder = state_home() / "127.0.0.1-7400"
    with claim_state_dir(folder):
        return folder


def test_two_hosts_that_share_a_home_each_have_a_folder(on):
    with (
        claim_state_dir(on("a", choose_default_state_dir)) as first,
        claim_state_dir(on("b", choose_default_state_dir)) as second,
    ):
        assert (on("a", default_state_dir), on("b", default_state_dir)) == (first.path, second.path)


def test_a_folder_that_names_no_host_goes_to_the_first_that_starts_a_broker(on, unnamed):
    assert on("b", default_state_dir) == unnamed  # to look is not to take
    assert [on(host, choose_default_state_dir) == unnamed for host in "abab"] == [True, False, True, False]
    assert [on(host, default_state_dir) == unnamed for host in "ab"] == [True, False]


@pytest.mark.parametrize("is_here", [True, False])
def test_such_a_folder_with_workers_goes_only_to_the_host_that_has_their_socket(on, unnamed, tmp_path, is_here):
    sockets = tmp_path / "eb-sockets"
    sockets.mkdir(mode=0o700)
    (unnamed / "lock").write_text(f"token\n{sockets}")
    Scratch.make(unnamed / "workers", "worker", "main")
    if not is_here:
        shutil.rmtree(sockets)
    assert (on("a", choose_default_state_dir) == unnamed) is is_here
