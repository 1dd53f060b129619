"""The commands of a `RUN` line, as steps. A command that is not known to be harmless is refused, never passed over."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from broker.sandbox.fork import base
from broker.sandbox.fork.pip_options import pip_install
from broker.sandbox.fork.steps import CannotFollow, FileCommand, Step, resolved
from broker.sandbox.fork.users import Users
from broker.sandbox.fork.words import commands, has_quoted_pattern, shell_words

# A server owns every file that it sees, and has a virtual environment already.
_HARMLESS = ("groupadd", "addgroup", "chown", "chgrp", "true")
_HARMLESS_SET = re.compile(r"([-+][euvx]*(o (pipefail|errexit|nounset|xtrace))? ?)*")
_FILE_OPTIONS = {"mkdir": "-p|--parents", "rm": "-[rRf]+", "chmod": "-R", "touch": "-c"}


def program_of(command: Sequence[str]) -> str:
    """Its name alone: `/usr/local/bin/python3.12` is `python`."""
    return re.sub(r"^(python|pip)3(\.\d+)?$", r"\1", PurePosixPath(command[0]).name)


def steps_of(script: str, folder: PurePosixPath, variables: Mapping[str, str], users: Users) -> Iterator[Step]:
    for text in commands(script):
        command = shell_words(text, {"HOME": users.home, **variables, "PWD": str(folder)})
        if not command:
            continue
        match [program_of(command), *command[1:]]:
            case ["pip", "install", *words] | ["python", "-m", "pip", "install", *words]:
                yield pip_install(words, folder, variables)
            case ["uv", "pip", "install", *words]:
                yield pip_install(words, folder, variables)
            case ["cd", path] if path != "-":
                folder = resolved(folder, path)
            case [program, *words] if program in _FILE_OPTIONS:
                if has_quoted_pattern(text):
                    raise CannotFollow(f"`{program}` has a quoted *, ? or [, which is no pattern. Take its quotes off")
                yield _file_command(program, words, folder)
            case ["useradd" | "adduser" as program, *words]:
                yield from users.add(program, words)
            case ["usermod", "-aG" | "-G", _, _] | ["usermod", "-a", "-G", _, _]:
                pass
            case ["set", *options] if _HARMLESS_SET.fullmatch(" ".join(options)):
                pass
            case ["pip", "cache", "purge"] | ["python", "-m", "venv", _]:
                pass
            case [program, *_] if program in _HARMLESS:
                pass
            case _:
                raise CannotFollow(
                    f"--sandbox fork cannot run `{' '.join(command[:2])}`: of RUN, it follows pip install and simple "
                    "file commands. Get what that line makes from a Python package or a COPY"
                )


def _file_command(program: str, words: Sequence[str], folder: PurePosixPath) -> FileCommand:
    options = [word for word in words if word.startswith("-")]
    paths = [word for word in words if not word.startswith("-")]
    for option in options:
        if not re.fullmatch(_FILE_OPTIONS[program], option):
            raise CannotFollow(f"`{program} {option}` is not followed. Leave that option out")
    if program == "mkdir":
        options = ["-p"]  # the base image's folders, such as /opt, are not among the image's files
    elif program == "chmod" and paths:
        options.append(paths.pop(0))  # the mode
    if "" in paths:
        raise CannotFollow(f"`{program}` is given an empty path. Set its variable, or leave it out")
    targets = [resolved(folder, path) for path in paths]
    for target in targets:
        base.refuse_if_pythons(target)
        if program == "rm" and any(map(target.is_relative_to, base.PROGRAM_FOLDERS)):
            raise CannotFollow(f"with --sandbox fork, {target} is the host's and cannot be removed. Leave it there")
    return FileCommand((program, *options, *targets))
