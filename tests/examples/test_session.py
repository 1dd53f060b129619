import os

from examples import session
from tests.stack import is_running


def test_what_a_command_left_behind_when_it_ended_is_asked_to_end_and_not_only_waited_for(tmp_path):
    """As `gym eval reverify` leaves its servers."""
    command = ["sh", "-c", "sleep 600 & echo $!"]
    with session.session("sh", command, tmp_path / "log", tmp_path, os.environ) as started:
        started.popen.wait()
        assert is_running(int(started.output))
        had_to_be_killed = started.stop()
    assert not had_to_be_killed
    assert not is_running(int(started.output))
