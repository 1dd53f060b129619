"""Runs a command on a host of the tests' own, whose network has two other hosts and none of the machine's.

Each of them tells a caller its name, on every address. This host also has a name server, on its loopback.
"""

import socket
import struct
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from broker.sandbox.linux import kernel
from tests.chaos.network import make_hosts

IN_A_SMALL_WORLD = [
    *("unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'mount -t tmpfs none /run; PATH="$PATH:/usr/sbin" "$@"; exit', "sh"),
    *(sys.executable, "-m", "tests.sandbox.small_world"),
]
"""Goes before a command. It needs root."""
PORT = 7400
OUTSIDE = "10.0.0.2"
"""Every name leads here."""
BROKER = "10.0.1.2"
THIS_HOST = ("10.0.0.1", "10.0.1.1")
_RESOLVER = "127.0.0.53"
_TELL_NAME = f"""
import socket, sys
listener = socket.create_server(("", {PORT}))
print(flush=True)
while True:
    with listener.accept()[0] as call:
        call.sendall(sys.argv[1].encode())
"""


def _resolve(server):
    while True:
        query, asker = server.recvfrom(512)
        question = query[12 : query.index(b"\0", 12) + 5]
        answers = [b"\xc0\x0c" + struct.pack("!HHIH", 1, 1, 60, 4) + socket.inet_aton(OUTSIDE)] * (question[-3] == 1)
        header = query[:2] + struct.pack("!5H", 0x8180, 1, len(answers), 0, 0)
        server.sendto(b"".join([header, question, *answers]), asker)


def main():
    outside, broker = make_hosts("outside", "broker")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "route", "add", "default", "via", OUTSIDE], check=True)
    for enter, name in ((outside.enter, "outside"), (broker.enter, "broker"), ([], "host")):
        subprocess.Popen([*enter, sys.executable, "-c", _TELL_NAME, name], stdout=subprocess.PIPE).stdout.readline()
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind((_RESOLVER, 53))
    threading.Thread(target=_resolve, args=[server], daemon=True).start()
    config = Path(tempfile.mkdtemp(dir="/run"), "resolv.conf")
    config.write_text(f"nameserver {_RESOLVER}\n")
    kernel.mount(str(config), "/etc/resolv.conf", flags=kernel.BIND)
    sys.exit(subprocess.call(sys.argv[1:]))


if __name__ == "__main__":
    main()
