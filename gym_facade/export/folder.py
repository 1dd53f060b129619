"""Writes an export's folders. A manifest of hashes tells our files from the user's, which are never lost silently."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from broker.episodes import BrokerError

MANIFEST = "export.json"
FORMAT = 1

Content = str | Callable[[], Iterable[str]]
"""A file's text, or what makes it in pieces, the same each time. Rows may take gigabytes."""


def write_folders(folders: Mapping[Path, Mapping[str, Content]], *, force: bool) -> None:
    """Refuses before it writes anything. A file that only an earlier export had is removed, unless it was edited."""
    try:
        writers = [_prepare(folder, files, force) for folder, files in folders.items()]
        for write in writers:
            write()
    except OSError as error:
        where = error.filename or "the export"
        raise BrokerError(f"cannot write {where}: {error.strerror}. Choose another ROOT.") from None


def _prepare(folder: Path, files: Mapping[str, Content], force: bool) -> Callable[[], None]:
    """Checks the folder, and returns what writes it."""
    earlier = _read_manifest(folder / MANIFEST, force)
    hashes = {name: _hash(content) for name, content in sorted(files.items())}
    present = {name: _hash_of_file(folder / name) for name in hashes | earlier if (folder / name).exists()}
    edited = [name for name in hashes if present.get(name) not in (None, hashes[name], earlier.get(name))]
    if edited and not force:
        raise BrokerError(
            f"exporting to {folder} would overwrite edits in {', '.join(edited)}. "
            "Pass --force to lose them, or choose another --name."
        )

    def write() -> None:
        for name, content in files.items():
            if present.get(name) != hashes[name]:
                _replace(folder / name, content)
        for name in earlier.keys() - hashes.keys():
            if present.get(name) == earlier[name]:
                (folder / name).unlink()
        _replace(folder / MANIFEST, json.dumps({"format": FORMAT, "files": hashes}, indent=2) + "\n")

    return write


def _read_manifest(path: Path, force: bool) -> dict[str, str]:
    try:
        manifest = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError):
        manifest = None
    match manifest:
        case {"format": int(newer)} if newer > FORMAT and not force:
            raise BrokerError(f"{path} has format {newer}, and this release knows {FORMAT}. Upgrade, or pass --force.")
        case {"format": 1, "files": dict(files)} if all(map(_is_inside, files)):
            return files
    if force:
        return {}
    raise BrokerError(f"{path} is not an export's manifest. Pass --force to replace it, or choose another --name.")


def _is_inside(name: str) -> bool:
    return name.isprintable() and not {"", ".", ".."} & set(name.split("/"))


def _pieces(content: Content) -> Iterable[bytes]:
    return map(str.encode, [content] if isinstance(content, str) else content())


def _hash(content: Content) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(content):
        digest.update(piece)
    return digest.hexdigest()


def _hash_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _replace(path: Path, content: Content) -> None:
    """In one step, so that an export that is cut short leaves nothing that looks edited."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.writelines(_pieces(content))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
