"""Writes an export's folder. A manifest of hashes tells our files from the user's, which are never lost silently."""

import hashlib
import json
import os
from pathlib import Path

from broker.episodes import BrokerError

MANIFEST = "export.json"
FORMAT = 1


def write_folder(folder: Path, files: dict[str, str], *, force: bool) -> None:
    """Refuses before it writes anything. A file that only an earlier export had is removed, unless it was edited."""
    try:
        earlier = _read_manifest(folder / MANIFEST, force)
        hashes = {name: _hash(text.encode()) for name, text in sorted(files.items())}
        present = {name: _hash((folder / name).read_bytes()) for name in hashes | earlier if (folder / name).exists()}
        edited = [name for name in hashes if present.get(name) not in (None, hashes[name], earlier.get(name))]
        if edited and not force:
            raise BrokerError(
                f"exporting to {folder} would overwrite edits in {', '.join(edited)}. "
                "Pass --force to lose them, or choose another --name."
            )
        for name, text in files.items():
            if present.get(name) != hashes[name]:
                _replace(folder / name, text)
        for name in earlier.keys() - hashes.keys():
            if present.get(name) == earlier[name]:
                (folder / name).unlink()
        _replace(folder / MANIFEST, json.dumps({"format": FORMAT, "files": hashes}, indent=2) + "\n")
    except OSError as error:
        raise BrokerError(f"cannot write {error.filename or folder}: {error.strerror}. Choose another ROOT.") from None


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


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _replace(path: Path, text: str) -> None:
    """In one step, so that an export that is cut short leaves nothing that looks edited."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(text.encode())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
