import contextlib
import secrets
import sys
import textwrap

import pytest

from broker.sandbox.options import SandboxOptions
from broker.sources.spec import SourceSpec
from broker.workers.validation.results import validate_catalog

HEAD = "from broker.sources import BadArguments, Environment, tool\n"


@pytest.fixture
async def load(tmp_path, monkeypatch):
    """Opens a file with this text after one line of imports. The source has its `file`, `module` and `catalog`."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    async def opened(text, **options):
        file = tmp_path / f"env_{secrets.token_hex(4)}.py"
        file.write_text(HEAD + textwrap.dedent(text).lstrip("\n"))
        spec = SourceSpec(str(file), sandbox_options=SandboxOptions(**options).sandbox_json())
        source = spec.load(tmp_path)
        try:
            source.catalog = validate_catalog(await source.open())
        except ArithmeticError as error:
            raise spec.load_error(error) from error  # as a worker does
        stack.push_async_callback(source.close)
        source.file, source.module = file, sys.modules.pop(file.stem)
        return source

    async with contextlib.AsyncExitStack() as stack:
        yield opened
