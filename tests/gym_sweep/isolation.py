"""Gym's servers dial outside hosts, install packages and write beside their code. Here none of that leaves the run."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_INHERITED = ("PATH", "PYTHONPATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH")
_OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "WANDB_MODE": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "PIP_NO_INDEX": "1",
    "UV_OFFLINE": "1",
    "GRPC_VERBOSITY": "NONE",
    "DOCKER_HOST": "unix:///nonexistent/docker.sock",
}


def environment():
    """With none of the user's keys or proxies."""
    return {name: os.environ[name] for name in _INHERITED if name in os.environ} | _OFFLINE


def prepare(home):
    """For a process behind `ISOLATED`: gives it loopback and a home, and makes its packages read-only."""
    addresses = subprocess.check_output(["ip", "-oneline", "address"])
    assert not addresses, "this network is in use. Start the sweep with `python -m tests.gym_sweep`."
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["mount", "--bind", "--read-only", sys.prefix, sys.prefix], check=True)
    os.environ["HOME"] = str(home)
    os.environ["HF_HOME"] = str(home / "huggingface")
    os.environ["HF_DATASETS_CACHE"] = str(home / "huggingface")
    # Without a cluster's config in its home, a Ray head asks each cloud's metadata service.
    (Path.home() / "ray_bootstrap_config.yaml").write_text("{}")


@contextlib.contextmanager
def writable(folder):
    """Puts a copy in the place of an installed folder."""
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        subprocess.run(["mount", "--bind", copy, folder], check=True)
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)
