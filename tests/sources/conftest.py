import contextlib
import os
import sys
from dataclasses import replace
from unittest import mock

import pytest

from broker.sandbox.options import SandboxOptions
from broker.sources.spec import SourceSpec


@pytest.fixture
def episode_api():
    return False


@pytest.fixture
def scratch(tmp_path):
    return tmp_path / "scratch"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "bundle"


@pytest.fixture
async def serve(tmp_path, scratch, monkeypatch, episode_api):
    """Opens a source, and afterwards undoes what that set for the whole process."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.delitem(sys.modules, "workshop_env", raising=False)
    monkeypatch.delitem(sys.modules, "counter_env", raising=False)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, XDG_STATE_HOME=str(tmp_path / "home"), AGENT_ENV_CONFIG=""))

        async def serve(bundle, reward="", sandbox="", sandbox_wait=0, **options):
            spec = SourceSpec(str(bundle), sandbox, reward, episode_api, sandbox_wait)
            source = replace(spec, sandbox_options=SandboxOptions(**options).sandbox_json()).load(scratch)
            catalog = await source.open()
            stack.push_async_callback(source.close)
            return source, catalog.tasks

        yield serve
