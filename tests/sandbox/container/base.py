"""The tests' base image: Debian with Python, under the names that their Dockerfiles start from.

As a program, it turns a folder that debootstrap has filled into an archive such as `docker save` writes.
"""

import hashlib
import json
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

NAMES = ["debian:bookworm-slim", "python:3-slim", "python:3.13-slim"]
_CERTIFICATES = "etc/ssl/certs/ca-certificates.crt"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def prepare(files):
    """As in Python's own image, pip may install beside the system's packages. It trusts what this host does."""
    files.chmod(0o755)
    for unwanted in (*files.glob("usr/lib/python3*/EXTERNALLY-MANAGED"), *files.glob("var/cache/apt/archives/*.deb")):
        unwanted.unlink()
    shutil.copy(Path("/", _CERTIFICATES), files / "etc/ssl/host.pem")
    (files / "etc/pip.conf").write_text("[global]\ncert = /etc/ssl/host.pem\n")


def write_archive(files, archive, names=NAMES):
    with tempfile.TemporaryDirectory() as temporary:
        parts = Path(temporary)
        subprocess.run(
            ["tar", "-cf", parts / "layer.tar", "--numeric-owner", "--exclude=./dev/*", "."], cwd=files, check=True
        )
        with (parts / "layer.tar").open("rb") as layer:
            digest = hashlib.file_digest(layer, "sha256").hexdigest()
        config = {
            "architecture": _ARCHITECTURES[platform.machine()],
            "os": "linux",
            "config": {"Cmd": ["bash"]},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
            "history": [{"created": "2026-01-01T00:00:00Z", "created_by": "debootstrap"}],
        }
        (parts / "config.json").write_text(json.dumps(config))
        manifest = [{"Config": "config.json", "RepoTags": names, "Layers": ["layer.tar"]}]
        (parts / "manifest.json").write_text(json.dumps(manifest))
        draft = archive.with_suffix(".draft")
        with tarfile.open(draft, "w") as written:
            for part in parts.iterdir():
                written.add(part, part.name)
        draft.replace(archive)


if __name__ == "__main__":
    folder, target = map(Path, sys.argv[1:])
    prepare(folder)
    write_archive(folder, target.absolute())
