import contextlib
import os
import socket
import struct
import subprocess
import sys

import pytest

from broker.service.socket_owner import owner_of
from tests.other_user import UID, needs_root


@contextlib.contextmanager
def connection(host="127.0.0.1", source_port=0):
    """The caller's socket, its address and the listener's."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as server, socket.socket(family) as caller:
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        caller.bind(("", source_port))
        caller.connect(server.getsockname())
        with server.accept()[0]:
            yield caller, caller.getsockname()[:2], server.getsockname()[:2]


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.9", "::1"])
def test_our_own_connection_is_ours_even_when_it_has_no_more_to_say(host):
    with connection(host) as (caller, peer, listener):
        assert owner_of(peer, listener) == os.geteuid()
        caller.shutdown(socket.SHUT_WR)
        assert owner_of(peer, listener) == os.geteuid()


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_localhost_is_the_loopback_address_of_either_family(host):
    with connection(host) as (_, peer, (_, port)):
        assert owner_of(peer, ("LocalHost", port)) == os.geteuid()


@needs_root
def test_two_users_with_one_source_port_are_told_apart():
    with connection() as (_, peer, ours), connection(source_port=peer[1]) as (caller, _, theirs):
        os.fchown(caller.fileno(), UID, UID)
        assert (owner_of(peer, ours), owner_of(peer, theirs)) == (0, UID)


def test_a_connection_that_was_closed_is_nobodys():
    with connection() as (caller, peer, listener):
        caller.close()
        assert owner_of(peer, listener) is None


def test_a_connection_that_was_reset_is_not_taken_for_a_listener_on_its_port():
    with connection() as (caller, peer, listener):
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        caller.close()
        assert owner_of(peer, listener) is None
        with socket.create_server(peer):
            assert owner_of(peer, listener) is None


def test_a_system_that_cannot_be_asked_knows_no_owner(monkeypatch):
    with connection() as (_, peer, listener):
        monkeypatch.delattr(socket, "AF_NETLINK")
        assert owner_of(peer, listener) is None


def test_the_id_that_a_user_namespace_gives_to_all_strangers_is_nobodys():
    with connection() as (_, peer, listener):
        program = f"from broker.service.socket_owner import owner_of; print(owner_of({peer}, {listener}))"

        def seen_by(user):
            return subprocess.check_output(["unshare", f"--map-user={user}", sys.executable, "-c", program], text=True)

        assert (seen_by(1000), seen_by(65534)) == ("1000\n", "None\n")
