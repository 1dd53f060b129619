import subprocess

from tests.releases import RELEASES, Release
from tests.stack import BIN, ROOT


def test_the_proto_does_not_break_the_released_one(tmp_path):
    released = Release(RELEASES[-1], tmp_path)  # buf's own clone would not reach that far back
    command = [BIN / "buf", "breaking", "--against", released.folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
