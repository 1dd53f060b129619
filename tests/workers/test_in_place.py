"""A folder that has no snapshot."""

import asyncio
import os
import threading

import pytest

from broker.episodes import EpisodeFailed
from broker.sources.spec import SourceSpec
from broker.workers import in_place
from broker.workers.in_place import InPlace


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "verify.py").write_text("first")
    return tmp_path


def checker(folder, on_edit=print):
    return InPlace.of(SourceSpec(str(folder)), on_edit).refuse_if_edited


def rewrite_keeping_its_size_and_date(folder):
    file = folder / "verify.py"
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # the kernel's clock is coarse
        file.write_text("other")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "edit",
    [
        rewrite_keeping_its_size_and_date,
        lambda folder: (folder / "verify.py").unlink(),
        lambda folder: (folder / "more.py").touch(),
    ],
)
async def test_no_score_stands_after_an_edit_even_once_it_is_undone(folder, edit):
    heard = []
    check = checker(folder, heard.append)
    await check()
    edit(folder)
    for _ in range(2):
        with pytest.raises(EpisodeFailed, match=r"\.py was changed"):
            await check()
        (folder / "verify.py").write_text("first")
        (folder / "more.py").unlink(missing_ok=True)
    assert heard


async def test_what_no_version_covers_is_no_edit(folder):
    (folder / "ring").symlink_to("ring")
    heard = []
    check = checker(folder, heard.append)
    for name in ("__pycache__", ".git"):
        (folder / name).mkdir()
        (folder / name / "new").touch()
    await check()
    assert not heard


async def test_a_batch_of_verdicts_shares_two_looks_at_the_files(folder, monkeypatch):
    check = checker(folder)
    looks = []
    paths_in = in_place.paths_in
    all_have_asked = threading.Event()

    def slow_look(folder):
        all_have_asked.wait()
        looks.append(folder)
        return paths_in(folder)

    monkeypatch.setattr(in_place, "paths_in", slow_look)
    checking = asyncio.gather(*(check() for _ in range(16384)))
    asyncio.get_running_loop().call_soon(all_have_asked.set)
    await checking
    assert len(looks) == 2


def test_an_installed_bundle_is_watched_in_its_folder(folder, monkeypatch):
    monkeypatch.setattr("broker.sources.agentenv.bundle.locate_bundle", lambda _: (folder, ""))
    assert InPlace.of(SourceSpec("installed"), print).spec.folder == folder
