"""The notebook bundle of the fork's tests, with Dockerfiles that only a container can follow."""

from tests.sandbox.fork.notebook import SERVER, notebook

TWO_STAGES = """\
FROM python:3-slim AS builder
COPY requirements.txt .
RUN python -m venv /venv && /venv/bin/pip install -r requirements.txt

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends bc && rm -r /var/lib/apt/lists/*
COPY --from=builder /venv /venv
RUN useradd -m app
ENV PATH=/venv/bin:$PATH
USER app
WORKDIR /home/app
COPY server.py .
CMD ["uvicorn", "server:app", "--host", "0.0.0.0", "--port", "18765"]
"""

MORE_TOOLS = '''
    @tool()
    async def shell(self, command: str) -> str:
        """Runs a command, and gives its status and output."""
        import asyncio, subprocess
        done = await asyncio.to_thread(subprocess.run, command, shell=True, capture_output=True, text=True)
        return f"{done.returncode} {done.stdout}".strip()

    @tool()
    def hoard(self) -> str:
        self.held = b"x" * (400 << 20)
        __import__("signal").pause()
'''
# Each stops by itself at a size that harms no host.
HOGS = {
    "memory": """exec python -c 'import signal; held = b"x" * (600 << 20); signal.pause()'""",
    "disk": "for n in $(seq 200); do head -c 4M /dev/zero >/tmp/$n; sleep 0.02; done",
    "processes": "for n in $(seq 300); do sleep 600 >/dev/null 2>&1 & done",
}
SMALL_LIMITS = ("--sandbox-memory=200", "--sandbox-disk=32", "--sandbox-processes=64")


def two_stage_notebook(folder, files=None):
    """It also has the tools `shell(command)` and `hoard()`."""
    server = SERVER.replace("# MORE", MORE_TOOLS).replace(
        "Notebook().serve()", "app = Notebook().create_app().streamable_http_app()"
    )
    written = {"envs/notebook/Dockerfile": TWO_STAGES, "envs/notebook/server.py": server}
    return notebook(folder, files=written | (files or {}))
