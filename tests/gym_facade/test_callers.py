"""Whom the facade answers."""

import socket
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from gym_facade.options import FacadeOptions
from gym_facade.server.callers import allowed_peers
from tests import counting
from tests.gym_facade.scripted import ScriptedBroker, app_over, scripted_facade

NODE = "192.0.2.1"
OTHER_NODE = "192.0.2.2"


@pytest.mark.parametrize("path", ["/seed_session", "/increment", "/verify", "/mcp", "/ng-rollout/1/seed_session"])
def test_a_page_of_another_site_reaches_no_route(path):
    with scripted_facade(mcp=True) as (broker, http):
        reply = http.post(path, json=counting.row(), headers={"origin": "https://elsewhere.example"})
    assert (reply.status_code, broker.asked) == (403, [])
    assert "Origin" in reply.json()["detail"]


@pytest.mark.parametrize(
    ("origin", "status"),
    [
        (b"http://localhost:6274", 200),
        (b"http://127.0.0.1:7401", 200),
        (b"http://[::1]", 200),
        (b"http://testserver", 403),  # the same as `Host`, as when a site has pointed its name at us
        (b"http://localhost.elsewhere.example", 403),
        (b"null", 403),
        (b"http://[", 403),
        (b"\xff", 403),
    ],
)
def test_only_an_origin_on_loopback_is_not_foreign(origin, status):
    with scripted_facade() as (_, http):
        assert http.post("/seed_session", json=counting.row(), headers={b"origin": origin}).status_code == status


@pytest.mark.parametrize(
    ("insecure", "peer", "status"), [(False, NODE, 200), (False, OTHER_NODE, 403), (True, OTHER_NODE, 200)]
)
def test_on_the_nodes_address_it_serves_other_hosts_only_when_told_to(monkeypatch, insecure, peer, status):
    interfaces = {"eth0": [SimpleNamespace(family=socket.AF_INET, address=NODE)]}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    with TestClient(app_over(ScriptedBroker(), host=NODE, insecure=insecure), client=(peer, 1)) as http:
        assert http.post("/seed_session", json=counting.row()).status_code == status
        assert http.get("/metrics").status_code == status


def test_this_hosts_addresses_are_as_a_socket_names_its_peer():
    addresses = allowed_peers(FacadeOptions(host=NODE))
    assert "127.0.0.1" in addresses and not any("%" in address for address in addresses)
