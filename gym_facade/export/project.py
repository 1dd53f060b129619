"""The files that Gym installs and runs, and what the server's own broker installs."""

import json
from importlib.metadata import version

from broker.sources.spec import SourceKind
from gym_facade.export.gym_version import Gym
from gym_facade.export.package_url import PACKAGE

_AGENTENV = "agentenv-framework"

_APP = '''\
"""Gym runs this file. Its settings are in the server's block under configs/."""

from gym_facade.launched import main

if __name__ == "__main__":
    main()
'''

_PROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "{name}-server"
version = "0"
dependencies = [
    "nemo-gym",
    {requirement},
]

[tool.hatch.metadata]
allow-direct-references = true

[tool.hatch.build.targets.wheel]
bypass-selection = true

# With this table here, uv does not read the one in a Gym checkout above, which leaves out packages that we need.
[tool.uv]
exclude-dependencies = []
"""

_GYM_FROM_CHECKOUT = """
[tool.uv.sources]
nemo-gym = { path = "../..", editable = true }
"""

_REQUIREMENTS_HEAD = "# The server's own broker runs in an environment with only these. Add what your bundle imports.\n"


def project_files(name: str, gym: Gym, package_url: str) -> dict[str, str]:
    project = _PROJECT.format(name=name, requirement=json.dumps(f"{PACKAGE} @ {package_url}"))
    if gym.in_checkout:
        project += _GYM_FROM_CHECKOUT
    return {"app.py": _APP, "pyproject.toml": project}


def broker_requirements(kind: SourceKind, package_url: str) -> str:
    if kind is not SourceKind.AGENTENV:
        return f"{_REQUIREMENTS_HEAD}{PACKAGE} @ {package_url}\n"
    # AgentEnv promises nothing between versions, and this is the one that the rows were made with.
    return f"{_REQUIREMENTS_HEAD}{PACKAGE}[agentenv] @ {package_url}\n{_AGENTENV}=={version(_AGENTENV)}\n"
