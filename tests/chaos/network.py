"""Hosts on one machine: network namespaces, each joined by a veth pair to a router that can drop their packets.

The router is this process's own namespace, which `ISOLATED` gives it. That needs no root and has none of the machine's
interfaces, so nothing else can be reached from it.
"""

import contextlib
import subprocess
from pathlib import Path

_ENDS_WITH_ITS_PARENT = ["setpriv", "--pdeathsig=KILL"]
_NAMESPACES = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
# The shell stays as process 1, to collect orphans. Debian keeps `ip` in sbin, which a user's PATH may lack.
_SHELL = ["sh", "-ec", 'mount -t tmpfs none /run; TMPDIR=/run PATH="$PATH:/usr/sbin" "$@"; exit', "sh"]
ISOLATED = [*_ENDS_WITH_ITS_PARENT, *_NAMESPACES, *_SHELL]
"""Goes before a command. However that ends, the kernel removes its processes, interfaces and temporary files."""


def _run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


class Host:
    def __init__(self, name, subnet):
        self.name = name
        self.address = f"{subnet}.2"
        network = Path(f"/run/{name}.net")
        hostname = Path(f"/run/{name}.uts")
        namespaces = [f"--net={network}", f"--uts={hostname}"]
        self.enter = ["nsenter", *namespaces]
        """Goes before a command, which then runs on this host under the same process id."""

        network.touch()
        hostname.touch()
        _run("unshare", *namespaces, "hostname", name)
        _run("ip", "link", "add", "name", name, "up", "type", "veth", "peer", "name", "eth0", "netns", network)
        _run("ip", "address", "add", f"{subnet}.1/24", "dev", name)
        _run(*self.enter, "ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        _run(*self.enter, "ip", "link", "set", "eth0", "up")
        _run(*self.enter, "ip", "link", "set", "lo", "up")
        _run(*self.enter, "ip", "route", "add", "default", "via", f"{subnet}.1")

    def is_unanswered_by(self, other):
        """Whether its kernel is sending a packet to that host again and again."""
        return "backoff:" in _run(*self.enter, "ss", "--tcp", "--info", "dst", other.address)


def make_hosts(*names):
    assert not _run("ip", "-oneline", "address"), "this network is in use. Start the command behind ISOLATED."
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    return [Host(name, f"10.0.{number}") for number, name in enumerate(names)]


@contextlib.contextmanager
def dropping(*routes):
    """The router drops the packets of each (sender, receiver), and tells neither."""
    rules = [("from", sender.address, "to", receiver.address, "blackhole") for sender, receiver in routes]
    for rule in rules:
        _run("ip", "rule", "add", *rule)
    try:
        yield
    finally:
        for rule in rules:
            _run("ip", "rule", "delete", *rule)
