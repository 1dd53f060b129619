"""The commands of a released commit, taken from the repository's history and run with today's packages."""

import io
import subprocess
import tarfile

from tests.upstreams import ROOT

RELEASES = ["c16758d"]

_MAINS = {"episode-broker": "broker.cli.main", "gym-facade": "gym_facade.cli"}
_LAUNCH = """
import os, {main} as command
assert command.__file__.startswith(os.getcwd()), command.__file__
command.main()
"""


class Release:
    def __init__(self, commit, folder):
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
        assert archive.returncode == 0, f"this needs the repository's history: {archive.stderr.decode()}"
        self.folder = folder.resolve()
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(self.folder, filter="data")

    def start(self, stack, command, *arguments):
        launch = _LAUNCH.format(main=_MAINS[command])
        return stack.start("python", "-c", launch, *arguments, cwd=self.folder, env={"PYTHONPATH": str(self.folder)})
