"""Images made by hand, whose server evaluates the Python that it is posted."""

import asyncio
import sys
import sysconfig
import venv
from pathlib import Path

import aiohttp

from broker.sandbox.fork.follow import Image

SERVE = """
import http.server, json, os, socket, subprocess, sys
from pathlib import Path

def attempt(action):
    try:
        return action()
    except OSError as error:
        return type(error).__name__

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        posted = self.rfile.read(int(self.headers["Content-Length"])).decode()
        answer = json.dumps(eval(posted, globals())).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answer)

http.server.ThreadingHTTPServer(("0.0.0.0", 18765), Handler).serve_forever()
"""


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def make_image(folder, before="", *, files=(), libraries=None, arguments=("server.py",), variables=()):
    """The server runs `before` first. With `libraries`, the image has a virtual environment that holds just those."""
    write_files(folder / "files", {"app/server.py": before + SERVE, **dict(files)})
    python = Path(sys.executable)
    if libraries is not None:
        venv.create(folder / "venv", symlinks=True)
        write_files(Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"})), libraries)
        python = folder / "venv/bin/python"
    return Image(folder / "files", python, "/app", dict(variables), tuple(arguments))


async def ask(server, expression):
    async with aiohttp.ClientSession() as client, client.post(server.url, data=expression) as reply:
        return await reply.json(content_type=None)


async def start_many(template, count):
    return await asyncio.gather(*[template.start() for _ in range(count)])
