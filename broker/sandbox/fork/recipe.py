"""Reads a Dockerfile as a recipe that can be followed without Docker. It touches no file and runs nothing.

Each instruction is followed, is known to make no difference to a server, or is refused with its line.
"""

import io
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from dockerfile_parse import DockerfileParser  # type: ignore[import-untyped]

from broker.sandbox.fork import base
from broker.sandbox.fork.commands import program_of, steps_of
from broker.sandbox.fork.steps import CannotFollow, Copy, FileCommand, Line, Step, make_folder, resolved
from broker.sandbox.fork.users import Users, hides_from_others
from broker.sandbox.fork.words import (
    assignments,
    commands,
    expanded,
    has_bare_pattern,
    listed,
    names_in,
    shell_words,
    words,
)

_ROOT = PurePosixPath("/")
_HARMLESS = ("COMMENT", "LABEL", "MAINTAINER", "EXPOSE", "HEALTHCHECK", "STOPSIGNAL")
_OTHER_ESCAPE = re.compile(rb"^\W*#\s*escape\s*=\s*`", re.IGNORECASE | re.MULTILINE)
_OF_BASH_ALONE = re.compile(r"(?<!\$)\{\S*(,|\.\.)\S*\}|\$'")
_FLAG = re.compile(r"(--\S+)\s*")
_HARMLESS_FLAGS = ("--platform=", "--chown=", "--link", "--mount=type=cache,", "--network=")
_FETCHED_OR_UNPACKED = re.compile(r"://|^git@|\.(tar|tgz|tbz2|txz|tar\.\w+)$")


@dataclass
class Recipe:
    base: Line
    python: str
    """The version that `FROM` names, such as "3.12". Empty if any will do."""
    steps: list[tuple[Line, Step]] = field(default_factory=list)
    workdir: PurePosixPath = _ROOT
    variables: dict[str, str] = field(default_factory=dict)
    arguments: tuple[str, ...] = ()
    """What follows `python` in the command."""


def read_recipe(dockerfile: bytes, name: str, given: Mapping[str, str] | None = None) -> Recipe:
    """`name` is how errors name the file. `given` are the variables that the server will be started with."""
    reader = _Reader()
    line = Line(name, 1)
    try:
        if _OTHER_ESCAPE.search(dockerfile):
            raise CannotFollow(
                "--sandbox fork does not follow the directive `escape`. Leave it out, and escape with \\"
            )
        for number, keyword, text in _instructions(dockerfile):
            line = Line(name, number)
            reader.read(line, keyword, text)
        line = reader.command_line or line
        return reader.finish(given or {})
    except CannotFollow as cause:
        raise line.error(cause) from None


def _instructions(dockerfile: bytes) -> Iterator[tuple[int, str, str]]:
    # Docker lets a continued line run past blank ones. The parser lets it run only past comments, and needs its end.
    lines = [line.decode("utf-8-sig", "replace").rstrip() or "#" for line in dockerfile.splitlines()]
    parser = DockerfileParser(fileobj=io.BytesIO("\n".join([*lines, "\n"]).encode()))
    for each in parser.structure:
        if each["instruction"] not in _HARMLESS:
            yield each["startline"] + 1, each["instruction"], each["value"].strip()


class _Reader:
    def __init__(self) -> None:
        self.command_line: Line | None = None
        self._recipe: Recipe | None = None
        self._users = Users()
        self._args_before_base = dict(base.PLATFORM_ARGS)
        self._args: dict[str, str] = {}
        self._command: dict[str, list[str]] = {"ENTRYPOINT": [], "CMD": []}

    def read(self, line: Line, keyword: str, text: str) -> None:
        if not text:
            raise CannotFollow(f"{keyword} has no arguments. Correct it")
        if "\N{REPLACEMENT CHARACTER}" in text or "\0" in text:
            raise CannotFollow("this line is not UTF-8. Save the file as UTF-8")
        if self._recipe is None:
            self._read_before_base(line, keyword, text)
        else:
            self._recipe.steps += [(line, step) for step in self._steps(self._recipe, line, keyword, text)]

    def finish(self, given: Mapping[str, str]) -> Recipe:
        command = self._command["ENTRYPOINT"] + self._command["CMD"]
        if self._recipe is None or not command:
            raise CannotFollow(
                'the file ends without a command. End it with a line such as CMD ["python", "server.py"]'
            )
        if not self._users.is_root:
            _refuse_hidden_files(self._recipe)
        self._recipe.variables.setdefault("HOME", self._users.home)
        variables = {**self._recipe.variables, **given, "PWD": str(self._recipe.workdir)}
        self._recipe.arguments = _python_arguments(command, variables)
        return self._recipe

    def _read_before_base(self, line: Line, keyword: str, text: str) -> None:
        if keyword == "ARG":
            self._args_before_base |= _declared(text, self._args_before_base, {})
            return
        if keyword != "FROM":
            raise CannotFollow(f"{keyword} comes before FROM. Begin with FROM python")
        image = expanded(_without_flags(text), self._args_before_base).partition(" ")[0]
        python = base.NAME.fullmatch(image)
        if not python:
            raise CannotFollow(f'--sandbox fork cannot imitate the image "{image}". Use FROM python')
        self._recipe = Recipe(line, python["version"] or "")

    def _steps(self, recipe: Recipe, line: Line, keyword: str, text: str) -> Iterator[Step]:
        variables = base.VARIABLES | self._args | recipe.variables
        for name in names_in(text):
            if name in base.UNKNOWN_VARIABLES and name not in variables:
                raise CannotFollow(f"--sandbox fork cannot know the base image's ${name}. Set it first, with ENV")
        match keyword:
            case "ARG":
                self._args |= _declared(text, variables, self._args_before_base)
            case "ENV":
                recipe.variables |= assignments(text, variables)
            case "WORKDIR":
                recipe.workdir = resolved(recipe.workdir, expanded(text, variables))
                yield make_folder(recipe.workdir)
            case "USER":
                self._users.become(expanded(text, variables))
            case "VOLUME":
                yield from (make_folder(resolved(_ROOT, path)) for path in _paths(text, variables))
            case "COPY" | "ADD":
                yield _copy(keyword, text, recipe.workdir, variables)
            case "RUN":
                command = _as_list(_without_flags(text))
                script = _script_of(command) or shlex.join(command)
                yield from steps_of(script, recipe.workdir, variables, self._users)
            case "CMD" | "ENTRYPOINT":
                self._command[keyword] = _as_list(text)
                self.command_line = line
            case "FROM":
                raise CannotFollow("--sandbox fork follows no build of several stages. Make it one stage")
            case _:
                raise CannotFollow(f"--sandbox fork does not follow {keyword}. Leave it out")


def _declared(text: str, variables: Mapping[str, str], inherited: Mapping[str, str]) -> dict[str, str]:
    """The values that an `ARG` gives. A name alone takes the value that it had before `FROM`."""
    declared = {}
    for word in words(text, variables):
        name, has_value, value = word.partition("=")
        if has_value:
            declared[name] = value
        elif name in inherited:
            declared[name] = inherited[name]
    return declared


def _without_flags(text: str) -> str:
    while flag := _FLAG.match(text):
        if not flag[1].startswith(_HARMLESS_FLAGS):
            raise CannotFollow(f"--sandbox fork does not follow {flag[1]}. Leave it out")
        text = text[flag.end() :]
    return text


def _paths(text: str, variables: Mapping[str, str]) -> list[str]:
    paths = listed(text)
    return words(text, variables) if paths is None else [expanded(path, variables) for path in paths]


def _copy(keyword: str, text: str, workdir: PurePosixPath, variables: Mapping[str, str]) -> Copy:
    chmod = re.search(r"--chmod=([0-7]+)\s+", text)
    if chmod:
        text = text.replace(chmod[0], "", 1)
    paths = _paths(_without_flags(text), variables)
    if len(paths) < 2:
        raise CannotFollow(f"{keyword} needs a source and a target. Correct it")
    *sources, target = paths
    for source in sources:
        if source.startswith("<<") or (keyword == "ADD" and _FETCHED_OR_UNPACKED.search(source)):
            raise CannotFollow(f"--sandbox fork copies only files, and not {source}. Put them beside the Dockerfile")
    return Copy(
        sources=tuple(str(resolved(_ROOT, source).relative_to(_ROOT)) for source in sources),
        target=resolved(workdir, target),
        into_folder=target.rpartition("/")[2] in ("", ".", "..") or len(sources) > 1,
        mode=int(chmod[1], 8) if chmod else None,
        unpacks=keyword == "ADD",
    )


def _refuse_hidden_files(recipe: Recipe) -> None:
    """A server owns all its files, so it would read the answers that Docker keeps from its `USER`."""
    for line, step in recipe.steps:
        match step:
            case Copy(mode=int(bits)):
                mode = f"{bits:o}"
            case FileCommand(("chmod", *arguments)):
                mode = str(next((each for each in arguments if each != "-R"), ""))
            case _:
                continue
        if hides_from_others(mode):
            raise line.error(
                f"the mode {mode} may hide files from the USER, and with --sandbox fork a server reads all its files. "
                "Leave the mode out if they are no secret"
            )


def _as_list(text: str) -> list[str]:
    """Docker gives a command that is not written as a list to a shell."""
    command = listed(text)
    return ["/bin/sh", "-c", text] if command is None else command


def _script_of(command: list[str]) -> str | None:
    is_shell = len(command) > 2 and program_of(command) in ("sh", "bash") and command[1] == "-c"
    if is_shell and program_of(command) == "bash" and (special := _OF_BASH_ALONE.search(command[2])):
        raise CannotFollow(f"there is no bash to act on {special[0]}. Write its words in full")
    return command[2] if is_shell else None


def _python_arguments(command: list[str], variables: Mapping[str, str]) -> tuple[str, ...]:
    script = _script_of(command)
    match [command] if script is None else [_started(each, variables) for each in commands(script)]:
        case [["exec", *python]] | [[*python]] if len(python) > 1 and program_of(python) == "python":
            return tuple(python[1:])
    raise CannotFollow('--sandbox fork starts only a single `python ...`. Write it as CMD ["python", "-m", "MODULE"]')


def _started(command: str, variables: Mapping[str, str]) -> list[str]:
    """Its words, as the container's shell would have them at the start."""
    for name in names_in(command):
        if name not in variables:
            raise CannotFollow(f"the command uses ${name}, which no ENV sets. Have the server read it instead")
    if has_bare_pattern(command):
        raise CannotFollow("there is no shell to match the command's *, ? or [. Name the files, or quote the word")
    return shell_words(command, variables)
