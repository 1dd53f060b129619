"""Turns the arguments and variables of `pip install` into those of `uv pip install`. An unknown option is refused."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NoReturn

from broker.sandbox.fork.steps import CannotFollow, Install, resolved

_WITH_A_PATH = ("--requirement -r", "--constraint -c", "--editable -e", "--find-links -f")
_WITH_A_VALUE = ("--index-url -i", "--extra-index-url", "--trusted-host", "--no-binary", "--only-binary")
_SWITCHES = (
    *("--upgrade -U", "--no-deps", "--pre", "--require-hashes"),
    *("--no-index", "--no-build-isolation", "--force-reinstall"),
)
# These change how pip works or where it writes, and not what a server can import.
_IDLE_WITH_A_VALUE = ("--root-user-action", "--progress-bar", "--timeout --default-timeout", "--retries", "--cache-dir")
_IDLE_SWITCHES = (
    *("--no-cache-dir --no-cache", "--disable-pip-version-check", "--no-warn-script-location", "--no-input"),
    *("--quiet -q", "--verbose -v", "--user", "--system", "--break-system-packages"),
    *("--prefer-binary", "--compile", "--no-compile"),
)
_OFF = ("", "0", "false", "no", "off")
_ARCHIVES = (".whl", ".tar.gz", ".zip")


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("requirements", nargs="*")
        for spellings in (*_WITH_A_PATH, *_WITH_A_VALUE, *_IDLE_WITH_A_VALUE):
            self.add_argument(*spellings.split(), dest=spellings, action="append", default=[])
        for spellings in (*_SWITCHES, *_IDLE_SWITCHES):
            self.add_argument(*spellings.split(), dest=spellings, action="store_true")

    def error(self, message: str) -> NoReturn:
        raise CannotFollow(f"pip install cannot be followed, given its PIP_ variables too ({message}). Leave that out")


def pip_install(words: Sequence[str], folder: PurePosixPath, variables: Mapping[str, str]) -> Install:
    """`words` follow `pip install`."""
    given = vars(_Parser().parse_intermixed_args([*_options_in(variables), *words]))
    arguments: list[str | PurePosixPath] = [_long(spellings) for spellings in _SWITCHES if given[spellings]]
    for spellings in _WITH_A_VALUE:
        arguments += [f"{_long(spellings)}={value}" for value in given[spellings]]
    if given["--extra-index-url"]:
        arguments.append("--index-strategy=unsafe-best-match")  # as pip does: the best version of any index
    for spellings in _WITH_A_PATH:
        for value in given[spellings]:
            arguments += [_long(spellings), value if "://" in value else resolved(folder, value)]
    arguments += [resolved(folder, each) if _is_path(each) else each for each in given["requirements"]]
    return Install(tuple(arguments), folder, variables)


def _options_in(variables: Mapping[str, str]) -> Iterator[str]:
    """pip reads `PIP_INDEX_URL` as `--index-url`, and so on."""
    switches = " ".join([*_SWITCHES, *_IDLE_SWITCHES]).split()
    for name, value in variables.items():
        if not name.startswith("PIP_"):
            continue
        option = name.replace("PIP_", "--", 1).replace("_", "-").lower()
        if option not in switches:
            yield from (f"{option}={each}" for each in value.split())
        elif value.lower() not in _OFF:
            yield option


def _long(spellings: str) -> str:
    return spellings.split()[0]


def _is_path(requirement: str) -> bool:
    looks_like_one = requirement.startswith(".") or "/" in requirement or requirement.endswith(_ARCHIVES)
    return looks_like_one and "://" not in requirement
