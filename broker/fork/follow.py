"""Carries out a recipe's steps in a folder. Nothing outside that folder is written, least of all the build context."""

import asyncio
import glob
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from broker.console.logs import opening_log
from broker.fork.image import Image
from broker.fork.programs import ProgramFailed, run, uv
from broker.fork.recipe import Recipe
from broker.fork.steps import CannotFollow, Copy, FileCommand, Install, Step


def image_in(folder: Path, recipe: Recipe) -> Image:
    return Image(folder / "files", folder / "venv/bin/python", str(recipe.workdir), recipe.variables, recipe.arguments)


async def follow(recipe: Recipe, context: Path, python: Path, folder: Path) -> None:
    image = image_in(folder, recipe)
    image.files.mkdir()
    try:
        await uv("venv", "--no-project", f"--python={python}", folder / "venv", folder=folder)
    except ProgramFailed as error:
        raise recipe.base.error(f"uv cannot make an environment with {python}: {error}. Correct that") from None
    for line, step in recipe.steps:
        try:
            if isinstance(step, Install):
                opening_log.info("%s: installing packages", line)
            await _carry_out(step, context, image)
        except CannotFollow as cause:
            raise line.error(cause) from None
        except (ProgramFailed, OSError) as error:
            told = str(error).replace(str(image.files), "")
            raise line.error(f"this line failed: {told}. Correct that") from None
    _point_editables_at_the_container(image)


async def _carry_out(step: Step, context: Path, image: Image) -> None:
    match step:
        case Copy():
            await asyncio.to_thread(_copy, step, context, image.files)
        case FileCommand():
            await run(*_mapped(step.words, image.files))
        case Install():
            await _install(step, image)


def _copy(step: Copy, context: Path, files: Path) -> None:
    def copy_file(source: str | Path, target: str | Path) -> None:
        shutil.copy2(source, target)
        if step.mode is not None:
            Path(target).chmod(step.mode)

    target = _within(files, step.target)
    for pattern in step.sources:
        names = sorted(glob.glob(pattern.replace("[^", "[!"), root_dir=context, include_hidden=True))
        if not names and not glob.has_magic(pattern):
            raise CannotFollow(
                f'"{pattern}" is not beside the Dockerfile, or .dockerignore leaves it out. Correct that'
            )
        for source in (context / name for name in names):
            if source.is_dir():
                shutil.copytree(source, target, copy_function=copy_file, dirs_exist_ok=True)
                continue
            file = target / source.name if step.into_folder or len(names) > 1 or target.is_dir() else target
            file.parent.mkdir(parents=True, exist_ok=True)
            copy_file(source, file)


async def _install(step: Install, image: Image) -> None:
    folder = _within(image.files, step.folder)
    folder.mkdir(parents=True, exist_ok=True)
    await uv(
        *("pip", "install", f"--python={image.python}"),
        "--compile-bytecode",  # a server cannot write it
        "--link-mode=copy",  # a server cannot see uv's cache
        "--no-sources",  # pip does not read [tool.uv.sources]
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
