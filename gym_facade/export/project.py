"""The files that Gym installs and runs, and what the server's own broker installs."""

import json
from collections.abc import Collection
from importlib.metadata import distribution, version
from pathlib import Path
from urllib.parse import quote, urlsplit, urlunsplit

from broker.episodes import BrokerError
from broker.sources.spec import SourceKind
from gym_facade.export.gym_version import Gym

_PACKAGE = "episode-broker"
_AGENTENV = "agentenv-framework"

_APP = '''\
"""Gym runs this file. Its settings are in the export's configs/."""

from {module} import main

if __name__ == "__main__":
    main()
'''

_PROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "{name}"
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


def project_files(name: str, module: str, gym: Gym, url: str) -> dict[str, str]:
    """For one of Gym's servers, which runs the module's `main`."""
    project = _PROJECT.format(name=name, requirement=json.dumps(f"{_PACKAGE} @ {url}"))
    if gym.in_checkout:
        project += _GYM_FROM_CHECKOUT
    return {"app.py": _APP.format(module=module), "pyproject.toml": project}


def broker_requirements(kinds: Collection[SourceKind], url: str) -> str:
    if SourceKind.AGENTENV not in kinds:
        return f"{_REQUIREMENTS_HEAD}{_PACKAGE} @ {url}\n"
    # AgentEnv promises nothing between versions, and this is the one that the rows were made with.
    return f"{_REQUIREMENTS_HEAD}{_PACKAGE}[agentenv] @ {url}\n{_AGENTENV}=={version(_AGENTENV)}\n"


def package_url(given: str) -> str:
    """Where Gym can install this package from. It is on no index, so its bare name would fetch a stranger's."""
    if not given:
        return recorded_url(distribution(_PACKAGE).read_text("direct_url.json"))
    if "://" in given:
        return _public(given)
    path = Path(given).expanduser()
    if not path.exists():
        raise BrokerError(f"--package names {given}, which does not exist. Give a checkout, a wheel or a URL.")
    return path.resolve().as_uri()


def recorded_url(direct_url: str | None) -> str:
    """From the installer's record (PEP 610)."""
    if not direct_url:
        raise BrokerError(
            f"the installer did not record where {_PACKAGE} came from. Pass --package with its checkout, wheel or URL."
        )
    record = json.loads(direct_url)
    url = record["url"]
    if "vcs_info" in record:
        vcs = record["vcs_info"]
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if "subdirectory" in record:
        url = f"{url}#subdirectory={record['subdirectory']}"
    return _public(url)


def _public(url: str) -> str:
    """Without a password, a token or a signature, and with nothing that an installer would expand."""
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise BrokerError(f"the package's URL cannot be read: {error}. Pass another with --package.") from None
    user, _, host = parts.netloc.rpartition("@")
    if user and parts.scheme.endswith("ssh"):  # an account's name, which ssh needs
        host = f"{user.partition(':')[0]}@{host}"
    rest = urlunsplit(("", "", parts.path, "", parts.fragment))
    return quote(f"{parts.scheme}://{host}{rest}", safe="%/:@+#=&[]")
