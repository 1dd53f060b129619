"""A real Ray cluster on loopback, run by a process of its own so that Ray changes nothing in the tests' process."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from examples.ports import free_port
from tests.upstreams import ROOT

NODE = {"num_cpus": 2, "num_gpus": 1, "object_store_memory": 80 << 20}


class RayCluster:
    def __init__(self, process, folder, environment):
        self._process, self.folder, self.environment = process, folder, environment

    def start(self, **options):
        """Starts the head, which keeps its address across a `stop`."""
        self.address = getattr(self, "address", f"127.0.0.1:{free_port()}")
        self._dashboard = free_port()
        port = int(self.address.rpartition(":")[2])
        self.head = self._ask("head", gcs_server_port=port, dashboard_port=self._dashboard, **options)

    def stop(self):
        self._ask("stop")

    def add_node(self, **options):
        """Returns the node's id."""
        return self._ask("add", **options)

    def remove_node(self, node_id):
        self._ask("remove", node_id=node_id)

    def get(self, path):
        """What the dashboard answers."""
        headers = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        request = urllib.request.Request(f"http://127.0.0.1:{self._dashboard}{path}", headers=headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            return json.load(reply)

    def records(self, kind):
        """From the state API."""
        return self.get(f"/api/v0/{kind}?detail=1&limit=1000")["data"]["result"]["result"]

    def actors(self):
        """Those that are alive, or wait to be."""
        return [actor for actor in self.records("actors") if actor["state"] != "DEAD"]

    def _ask(self, verb, **options):
        print(json.dumps([verb, options]), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, (self.folder / "log").read_text()[-4000:]
        return json.loads(answer)


@contextlib.contextmanager
def ray_cluster(python=sys.executable):
    folder = Path(tempfile.mkdtemp(prefix="ray"))  # short, since Ray's sockets are in it
    environment = {
        "RAY_TMPDIR": str(folder),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray to loopback
    }
    # Without this file in its home, a head asks the clouds' metadata addresses where it is, even with usage stats off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    home = {"HOME": str(folder), "XDG_STATE_HOME": str(folder / "state")}
    nodes = os.environ | environment | home | {"CUDA_VISIBLE_DEVICES": "0"}
    command, pipes = [python, "-m", __name__], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    try:
        with (
            (folder / "log").open("w") as log,
            subprocess.Popen(command, **pipes, stderr=log, env=nodes, cwd=ROOT, text=True) as process,
        ):
            yield RayCluster(process, folder, environment)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def use_up_a_failure():
    """A `worker_process_setup_hook`, which fails once for each file in $SETUP_FAILURES."""
    for failure in Path(os.environ["SETUP_FAILURES"]).iterdir():
        failure.unlink()
        raise OSError("the node is not ready")


def main():
    from ray.cluster_utils import Cluster

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    cluster, nodes = Cluster(), {}
    try:
        for verb, options in map(json.loads, sys.stdin):
            answer = None
            if verb == "head":
                options["_system_config"] = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}
            if verb in ("head", "add"):
                # A node unpacks a job's files afresh. In a shared folder, it would remove them under another's actor.
                options["runtime_env_dir_name"] = f"runtime_resources_{secrets.token_hex(4)}"
                node = cluster.add_node(**NODE | options)
                nodes[answer := node.node_id] = node
            elif verb == "remove":
                cluster.remove_node(nodes.pop(options["node_id"]), allow_graceful=False)
            else:
                cluster.shutdown()
                cluster = Cluster()
            print(json.dumps(answer), file=answers, flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
