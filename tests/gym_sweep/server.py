"""One of Gym's servers as a process. Gym is slow to import, so each is forked from one process that has done so."""

import contextlib
import json
import multiprocessing
import os
import random
import re
import runpy
import signal
import socket
import sys
import tempfile
from pathlib import Path

from examples.ports import free_port
from tests.stack import until

START_SECONDS = 60

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["nemo_gym.base_resources_server", "nemo_gym.base_responses_api_model", __name__])
_ERROR_LINE = re.compile(r"(?m)^(?:\(\S+\) )?([\w.]+(?:Error|Exception|Exit)\b.*(?:\n\w.*)?)")


class DoesNotStart(Exception):
    pass


@contextlib.asynccontextmanager
async def running(shipped, model_port, ray_address):
    """Gives the URL of a server that has played nothing yet."""
    port = free_port()
    config = shipped.global_config(port, model_port, ray_address)
    with tempfile.NamedTemporaryFile() as log:
        process = _FORKS.Process(target=_serve, args=(shipped.entrypoint, shipped.instance, config, log.name))
        process.start()
        try:
            with contextlib.suppress(AssertionError):
                await until(lambda: _listens(port) or not process.is_alive(), patience=START_SECONDS)
            if not _listens(port):
                raise DoesNotStart(_last_words(process, Path(log.name).read_text(errors="replace")))
            yield f"http://127.0.0.1:{port}"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()


def _serve(entrypoint, instance, config, log):
    """As `gym env start` runs it: `python ENTRYPOINT` in its folder."""
    os.setsid()
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    os.environ["NEMO_GYM_CONFIG_DICT"] = json.dumps(config)
    os.environ["NEMO_GYM_CONFIG_PATH"] = instance
    os.chdir(entrypoint.parent)
    sys.path.insert(0, str(entrypoint.parent))
    sys.argv = [str(entrypoint)]
    multiprocessing.set_start_method(None, force=True)
    random.seed(0)  # so that less is put down to chance
    runpy.run_path(str(entrypoint), run_name="__main__")


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _last_words(process, output):
    if process.is_alive():
        return f"not ready after {START_SECONDS} s"
    errors = _ERROR_LINE.findall(output) or [output[-200:]]
    return " ".join(errors[-1].split())
