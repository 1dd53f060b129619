"""A bundle in the published shape, whose server keeps its state in files at fixed paths.

The task `jot` scores the number in the note, as a percentage. Tools: `write(text)`, `look(path)`, `variables()`,
`link(path, target)` and `die()`. The task `read` first loads the note "42" with `load_artifact`.
"""

import json
import shutil

from tests.upstreams import ROOT

LEDGER = ROOT / "examples/ledger"

DOCKERFILE = """\
FROM python:3-slim
WORKDIR /app
COPY requirements.txt .
RUN pip install -r requirements.txt
COPY . .
CMD ["python", "server.py"]
"""

SERVER = """
import json, os
from pathlib import Path

from agentenv_protocol import AgentEnvEnvironment, DataPart, add_data, environment_card, get_data, reset_data, tool

NOTES = Path("/tmp/note"), Path("note")


@environment_card(name="notebook")
class Notebook(AgentEnvEnvironment):
    @tool()
    def write(self, text: str) -> str:
        for note in NOTES:
            with note.open("a") as file:
                file.write(text)
        return "Written."

    @tool()
    def look(self, path: str) -> str:
        return " ".join(sorted(os.listdir(path)))

    @tool()
    def variables(self) -> str:
        return json.dumps(dict(os.environ))

    @tool()
    def link(self, path: str, target: str) -> str:
        os.symlink(target, path)
        return "Linked."

    @tool()
    def die(self) -> str:
        os._exit(1)

    @reset_data
    def reset(self):
        for note in NOTES:
            note.write_text("")

    @add_data
    def add(self, parts):
        self.write(Path(parts[0].file.uri.removeprefix("file://")).read_text())

    @get_data
    def data(self):
        return [DataPart(data={"notes": [note.read_text() if note.exists() else "0" for note in NOTES]})]

# MORE

Notebook().serve()
"""

VERIFIER = """
from agentenv_protocol import client

async def verify(mcp_url):
    [note] = set((await client.get_data(mcp_url.removesuffix("/mcp"))).parts[0].data["notes"])
    return [{"score": int(note) / 100}]
"""

DEPLOY = {"id": "env", "type": "deploy_env", "env_id": "notebook"}
LOAD = {"id": "load", "type": "load_artifact", "env_id": "notebook", "artifact_id": "answer"}
AGENT = {"id": "agent", "type": "deploy_agent", "a2a_agent_id": "absent", "env_ids": ["notebook"]}
PROMPT = {"id": "play", "type": "prompt_agent", "prompt": "Write a number."}
SCORE = {
    "id": "note",
    "type": "env_outcome_verifier",
    "env_id": "notebook",
    "file_artifact_id": "check",
    "score_aggregator": "weighted_average",
}


def notebook(folder, *, provider="server", more="", files=None):
    """Writes the bundle. `more` is code for the end of the server's class, and `files` are added or replace others."""
    written = {
        "envs/notebook/env.toml": f'env_provider_type = "{provider}"\n',
        "envs/notebook/Dockerfile": DOCKERFILE,
        "envs/notebook/.dockerignore": "env.toml\n*.secret\n",
        "envs/notebook/answers.secret": "",
        "envs/notebook/server.py": SERVER.replace("# MORE", more),
        "artifacts/check/verify.py": VERIFIER,
        "artifacts/answer/artifact.toml": 'type = "environment"\nenvironment_name = "notebook"\n',
        "artifacts/answer/answer.txt": "42",
        "tasks/jot.json": [DEPLOY, AGENT, PROMPT, SCORE],
        "tasks/read.json": [DEPLOY, LOAD, AGENT, PROMPT, SCORE],
    }
    (folder / "envs/notebook").mkdir(parents=True)
    shutil.copy(LEDGER / "envs/ledger/requirements.txt", folder / "envs/notebook")
    for name, content in (written | (files or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder
