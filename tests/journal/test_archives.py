import json
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.journal.filling import journal_of, rows_of
from tests.other_user import AS_OTHER_USER, needs_root
from tests.stack import BIN


@pytest.fixture
def shelf():
    """Not under pytest's own folder, which is private."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@needs_root
@pytest.mark.parametrize("left_by", ["a stop", "a kill", "a kill, and a copy without the log's index"])
async def test_a_folder_that_may_not_be_written_is_read_whole(stack, shelf, left_by):
    running = shelf / "running"
    archive = shelf / "archive"
    running.mkdir()
    with journal_of(running, [rows_of(1.0), rows_of(0.0)]):
        shutil.copytree(running, archive)
    if left_by == "a stop":
        archive = running
    elif left_by != "a kill":
        (archive / "journal.sqlite-shm").unlink()
    before = {path: path.read_bytes() for path in archive.iterdir()}

    code, output = await stack.run(*AS_OTHER_USER, BIN / "episode-broker", "tasks", "--json", f"--state-dir={archive}")
    assert code == 0, output
    assert (json.loads(output)["scored"], json.loads(output)["mean"]) == (2, 0.5)
    assert {path: path.read_bytes() for path in archive.iterdir()} == before
