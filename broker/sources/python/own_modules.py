"""The modules that are a `python:` source's own, and so part of its version. None of them is run to find out.

They are those of its package, or those beside it if it is in none, and the neighbours of that package or module which
its imports lead to. No other folder is searched, so a source may lie in a home or in a trainer's checkout.
"""

import ast
import contextlib
import importlib.util
import os
import sysconfig
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path

from broker.sources.python.modules import find_module_file, find_without_running

_THIS_PRODUCT = __name__.partition(".")[0]

Modules = dict[str, Path]
"""Each file by the path that its module's name gives it, such as "game/rules.py"."""


def own_modules(module: str) -> Modules:
    """The named module comes first."""
    file = find_module_file(module)
    found: Modules = {}
    for spec, name in _reached_from(module):
        package = name.rpartition(".")[0]
        origin = Path(spec.origin or "")
        if _path_of(name, origin) in found:
            continue
        found[_path_of(name, origin)] = origin
        if spec.submodule_search_locations:
            found |= _under(origin.parent, name, above=frozenset())
        elif package:
            found |= _directly_in(origin.parent, package)
        elif name == module and not is_installed(origin):
            found |= {path: each for path, each in _directly_in(origin.parent, "").items() if _is_importable(each)}
    return _named_first(_path_of(module, file), file, found)


def modules_in_snapshot(module: str, snapshot: Path) -> Modules:
    """As `own_modules`. A snapshot that is a file holds the named module alone."""
    if snapshot.is_file():
        return {_path_of(module, snapshot): snapshot}
    found = {str(path.relative_to(snapshot)): path for path in snapshot.rglob("*.py")}
    as_package = _path_of(module, Path("__init__.py"))
    named = as_package if as_package in found else _path_of(module, Path("module.py"))
    return _named_first(named, snapshot / named, found)


def is_installed(file: Path) -> bool:
    in_standard_library = file.is_relative_to(sysconfig.get_path("stdlib"))
    return in_standard_library or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def is_users(filename: str) -> bool:
    """Of a frame's file: it is neither a library's nor ours."""
    file = Path(filename)
    return file.suffix == ".py" and not is_installed(file) and not file.is_relative_to(Path(__file__).parents[2])


def _named_first(path: str, file: Path, found: Modules) -> Modules:
    return {path: file} | {each: found[each] for each in sorted(found) if each != path}


def _path_of(module: str, file: Path) -> str:
    return module.replace(".", "/") + ("/__init__.py" if file.stem == "__init__" else ".py")


def _reached_from(module: str) -> list[tuple[ModuleSpec, str]]:
    """Those with source code, each package ahead of its modules."""
    reached = {}
    seen = set()
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if not name or name in seen:
            continue
        seen.add(name)
        if not _is_neighbour(name.partition(".")[0], module.partition(".")[0]):
            continue
        waiting.append(name.rpartition(".")[0])
        spec = find_without_running(name)
        if spec and spec.origin and spec.origin.endswith(".py"):
            reached[name] = spec
            package = name if spec.submodule_search_locations else name.rpartition(".")[0]
            waiting += _imports_in(Path(spec.origin), package)
    return [(reached[name], name) for name in sorted(reached)]


def _is_neighbour(top: str, of: str) -> bool:
    if top in (of, _THIS_PRODUCT):
        return top != _THIS_PRODUCT
    return any(not is_installed(folder) for folder in _folders_with(top) & _folders_with(of))


def _folders_with(top: str) -> set[Path]:
    spec = find_without_running(top)
    if spec is None:
        return set()
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
    return {Path(place).absolute().parent for place in places}


def _is_importable(file: Path) -> bool:
    """A script may have the name of a library that comes first."""
    spec = find_without_running(file.stem) if file.stem.isidentifier() and not file.stem.startswith("__") else None
    return spec is not None and spec.origin == str(file)


def _imports_in(file: Path, package: str) -> Iterator[str]:
    """What may be modules. A file that cannot be parsed has none, and its worker will say what is wrong with it."""
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        tree = ast.parse(file.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                with contextlib.suppress(ImportError):
                    base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{base}.{each.name}" for each in node.names)


def _under(folder: Path, package: str, above: frozenset[Path]) -> Modules:
    """`above` ends a ring of links."""
    found = _directly_in(folder, package)
    above |= {folder.resolve()}
    for entry in _entries(folder):
        if "." not in entry.name and entry.is_dir() and Path(entry).resolve() not in above:
            found |= _under(Path(entry), f"{package}.{entry.name}", above)
    return found


def _directly_in(folder: Path, package: str) -> Modules:
    files = [Path(each) for each in _entries(folder) if each.name.endswith(".py") and each.name.count(".") == 1]
    readable = [file for file in files if os.access(file, os.R_OK) and file.is_file()]
    return {os.path.join(*package.split("."), file.name): file for file in readable}


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:  # nothing could be imported from it either
        return []
