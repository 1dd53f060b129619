"""Carries out a recipe's steps in a folder. Nothing outside that folder is written, least of all the build context."""

import asyncio
import glob
import os
import shutil
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from broker.console.logs import opening_log
from broker.sandbox.cache import Lock
from broker.sandbox.fork import base
from broker.sandbox.fork.recipe import Recipe
from broker.sandbox.fork.steps import CannotFollow, Copy, FileCommand, Install
from broker.sandbox.programs import ProgramFailed, run, uv


@dataclass(frozen=True)
class Image:
    """Never changed once it is built, so any number of workers may share it."""

    files: Path
    """What the recipe put into the container: `files/app/server.py` is `/app/server.py` there."""
    python: Path
    """The interpreter of the image's own virtual environment, which holds what the recipe installed."""
    workdir: str
    """An absolute path in the container."""
    variables: Mapping[str, str]
    """From `ENV`, and the `HOME` of its `USER`."""
    arguments: tuple[str, ...]
    """What follows `python` in the command, such as `("-m", "package.server")`."""
    lock: Lock | None = field(default=None, compare=False)
    """Keeps it in the cache."""


def image_in(folder: Path, recipe: Recipe) -> Image:
    return Image(folder / "files", folder / "venv/bin/python", str(recipe.workdir), recipe.variables, recipe.arguments)


async def follow(recipe: Recipe, context: Path, python: Path, folder: Path) -> None:
    image = image_in(folder, recipe)
    for path in map(PurePosixPath, base.FOLDERS):
        _within(image.files, path).mkdir(parents=True)
        if path.name == "tmp":
            _within(image.files, path).chmod(0o1777)
    try:
        await uv("venv", "--no-project", f"--python={python}", folder / "venv", folder=folder)
    except ProgramFailed as error:
        raise recipe.base.error(f"uv cannot make an environment with {python}: {error}. Correct that") from None
    for line, step in recipe.steps:
        try:
            match step:
                case Copy():
                    await asyncio.to_thread(_copy, step, context, image.files)
                case FileCommand():
                    await run(*_mapped(step.words, image.files))
                case Install():
                    opening_log.info("%s: installing packages", line)
                    await _install(step, image)
        except CannotFollow as cause:
            raise line.error(cause) from None
        except (ProgramFailed, OSError) as error:
            told = str(error).replace(str(image.files), "")
            raise line.error(f"this line failed: {told}. Correct that") from None
    _point_editables_at_the_container(image)


def _copy(step: Copy, context: Path, files: Path) -> None:
    def copy_file(source: str | Path, target: str | Path) -> None:
        base.refuse_if_pythons(PurePosixPath("/", Path(target).relative_to(files)))
        shutil.copy2(source, target)
        if step.mode is not None:
            Path(target).chmod(step.mode)

    target = _within(files, step.target)
    into_folder = step.into_folder or target.is_dir() or str(step.target) in base.SYSTEM_FOLDERS
    for pattern in step.sources:
        names = sorted(glob.glob(pattern.replace("[^", "[!"), root_dir=context, include_hidden=True))
        if not names and not glob.has_magic(pattern):
            raise CannotFollow(
                f'"{pattern}" is not beside the Dockerfile, or .dockerignore leaves it out. Correct that'
            )
        for source in (context / name for name in names):
            if source.is_dir():
                _refuse_links_out_of(source, context)
                shutil.copytree(source, target, symlinks=True, copy_function=copy_file, dirs_exist_ok=True)
                continue
            if step.unpacks and tarfile.is_tarfile(source):
                raise CannotFollow(f"--sandbox fork does not unpack {source.name}. Put its files beside the Dockerfile")
            file = target / source.name if into_folder or len(names) > 1 else target
            file.parent.mkdir(parents=True, exist_ok=True)
            copy_file(source, file)


def _refuse_links_out_of(folder: Path, context: Path) -> None:
    """A link is copied as a link, and a later step must not write through one to the host's files."""
    for link in filter(Path.is_symlink, folder.rglob("*")):
        written = os.path.normpath(link.parent.relative_to(folder) / link.readlink())
        if written.split("/")[0] in ("..", "") or not Path(os.path.realpath(link)).is_relative_to(folder.resolve()):
            raise CannotFollow(
                f'the link "{link.relative_to(context)}" leads out of the folder that is copied. '
                "Put what it leads to in its place"
            )


async def _install(step: Install, image: Image) -> None:
    folder = _within(image.files, step.folder)
    folder.mkdir(parents=True, exist_ok=True)
    await uv(
        *("pip", "install", f"--python={image.python}"),
        "--compile-bytecode",  # a server cannot write it
        "--link-mode=copy",  # a server cannot see uv's cache
        "--no-sources",  # pip does not read [tool.uv.sources]
        f"--project={image.python.parent}",  # nor the rest of [tool.uv], which uv looks for from here
        *_mapped(step.arguments, image.files),
        folder=folder,
        # A variable that holds a path, such as PATH or HOME, holds one of the container's.
        variables={name: value for name, value in step.variables.items() if not value.startswith("/")},
    )


def _point_editables_at_the_container(image: Image) -> None:
    """`pip install -e` records where the source is, and a server must import its own copy."""
    for pattern in ("*.pth", "_*editable_*.py"):
        for path in image.python.parents[1].glob(f"lib/*/site-packages/{pattern}"):
            recorded = path.read_bytes()
            if bytes(image.files) in recorded:
                inside = recorded.replace(bytes(image.files) + b"/", b"/")
                path.write_bytes(inside.replace(bytes(image.files), b"/"))


def _mapped(words: Sequence[str | PurePosixPath], files: Path) -> Iterator[str | Path]:
    """With each path made the image's, and expanded as a shell would."""
    for word in words:
        if isinstance(word, str):
            yield word
        else:
            matches = sorted(glob.glob(str(word).lstrip("/"), root_dir=files))
            yield from [files / match for match in matches] or [_within(files, word)]


def _within(files: Path, path: PurePosixPath) -> Path:
    return files / path.relative_to("/")
