"""A broker of one's own, on loopback, for the length of a block."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator

from broker.console.options import ENV_PREFIX
from broker.episodes import BrokerError

_LISTENING = re.compile(r"listening on (\S+)")


@contextlib.contextmanager
def private_broker(*arguments: str) -> Iterator[str]:
    """Runs `episode-broker serve ARGUMENTS` on a free port and yields its address. It dies with this process."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)}
    command = [sys.executable, "-P", "-m", "broker.cli.private", "--listen=127.0.0.1:0", *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment, start_new_session=True
    ) as process:
        assert process.stdout
        line = process.stdout.readline()
        if not (listening := _LISTENING.match(line)):
            raise BrokerError(line.strip() or "the broker did not start. Its own error is above.")
        yield listening[1]
