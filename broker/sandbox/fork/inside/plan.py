"""What the worker tells a template as it starts. Nothing else of the worker's reaches it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import NamedTuple

HOME = "/root"
OURS = "/.fork"
"""In the image's root: our code, the plan, and room to mount an episode's root."""
PACKAGE = "_fork_sandbox"
"""The name of `broker.sandbox` there, which none of a server's modules will have."""
PLAN = f"{OURS}/plan.json"


class Plan(NamedTuple):
    files: str
    python: str
    workdir: str
    variables: dict[str, str]
    arguments: list[str]
    barred: list[str] | None
    """The addresses that an episode may not call, or None for all."""
    modules: Mapping[str, str] = {}
    """The name and file of each module that a trial of the server imported."""
    final_variables: Mapping[str, str] = {}
    """The variables as that trial left them."""
    is_warm: bool = False
    """Whether the template imports the libraries. If not, each of its forks starts a new interpreter."""

    def dump(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def parse(cls, text: str) -> Plan:
        return cls(**json.loads(text))

    @classmethod
    def read(cls) -> Plan:
        with open(PLAN) as file:
            return cls.parse(file.read())


def calling(module: str, *arguments: int) -> list[str]:
    """The arguments with which Python, in the image's root, calls `main` of one of these modules."""
    lines = [
        "import sys",
        "path = sys.path",
        f"sys.path = [{OURS!r}, *filter(None, path)]",  # without the working folder, which may hide a standard module
        f"from {PACKAGE}.fork.inside.{module} import main",
        "sys.path = path",
        f"main(*{arguments})",
    ]
    return ["-c", "; ".join(lines)]
