"""The `servers` marker, which keeps a test out of `make quick`.

A test gets it by itself when its code, or a fixture's that it uses, leads to one of `STARTERS`. A test without it
fails if it starts one of our servers some other way.
"""

import functools
import inspect
import re
import subprocess
from types import CodeType
from unittest import mock

import pytest

from broker.client import private_broker
from tests.stack import Stack
from tests.upstreams import Server
from tests.workers.ray_cluster import ray_cluster

STARTERS = (Stack, Server, private_broker, ray_cluster)
_FOLLOWED = ("tests.", "bench.")
_SERVER_COMMAND = re.compile(r"(episode-broker|gym-facade) (serve|worker)\b|-m broker\.(cli\.private|workers)")


def pytest_configure(config):
    config.addinivalue_line("markers", "servers: starts server processes, so `make quick` leaves it out")


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if any(map(starts_servers, [item.function, *_fixtures_of(item)])):
            item.add_marker("servers")


def _fixtures_of(item):
    fixtures = [definitions[-1].func for definitions in item._fixtureinfo.name2fixturedefs.values()]
    if "getfixturevalue" in _names_in(inspect.unwrap(item.function).__code__):  # it may ask for any in its module
        fixtures += [each.__wrapped__ for each in vars(item.module).values() if hasattr(each, "_fixture_function")]
    return fixtures


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    if item.get_closest_marker("servers"):
        return (yield)
    start = subprocess.Popen.__init__

    def start_unless_a_server(popen, args, *more, **options):
        command = " ".join(map(str, args)) if isinstance(args, list | tuple) else str(args)
        if _SERVER_COMMAND.search(command):
            pytest.fail(f"this test starts `{command}`, so it needs @pytest.mark.servers")
        start(popen, args, *more, **options)

    with mock.patch.object(subprocess.Popen, "__init__", start_unless_a_server):
        return (yield)


@functools.cache
def starts_servers(function):
    """Whether it names one of `STARTERS`, itself or through the tests' own functions and classes."""
    seen = set()
    waiting = [function]
    while waiting:
        found = waiting.pop()
        if found in STARTERS:
            return True
        if found not in seen and found.__module__.startswith(_FOLLOWED):
            seen.add(found)
            waiting += [each for each in _used_by(found) if inspect.isfunction(each) or inspect.isclass(each)]
    return False


def _used_by(found):
    if inspect.isclass(found):
        return [*found.__bases__, *vars(found).values()]
    function = inspect.unwrap(found)
    return [function.__globals__.get(name) for name in _names_in(function.__code__)]


def _names_in(code):
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
