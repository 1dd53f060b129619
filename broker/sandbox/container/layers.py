"""Where a worker's sandboxes write. This imports little, since whoever cleans up after a worker needs it."""

import subprocess
from pathlib import Path

from broker.sandbox.container.inside.launch import as_images_root


def layers_in(scratch: Path) -> Path:
    return scratch / "containers"


def remove_layers(scratch: Path) -> None:
    """An ordinary user could not remove the files of a sandbox's other users."""
    if layers_in(scratch).exists():
        subprocess.run(as_images_root("rm", "-rf", "--", str(layers_in(scratch))), stdin=subprocess.DEVNULL)
