"""Runs a server as `python ARGUMENTS` would, in an interpreter that has already started with the same flags."""

from __future__ import annotations

import builtins
import getopt
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType

_FLAGS = "bBdEIOPqRsSuvW:X:"


class Command:
    def __init__(self, arguments: list[str]) -> None:
        """Raises `getopt.GetoptError` unless they name a script, a module or code."""
        self.flags: list[str] = []
        self.kind = ""
        """`-m`, `-c`, or nothing for a script."""
        self._code: CodeType | None = None
        rest = list(arguments)
        while rest and rest[0].startswith("-") and not self.kind:
            rest = self._take_option(rest)
        if not rest:
            raise getopt.GetoptError("it names no script or module")
        self.target = rest[0]
        self._argv = [self.kind or self.target, *rest[1:]]

    def _take_option(self, words: list[str]) -> list[str]:
        """Reads one word, and its value, at a time: what follows the value of `-m` belongs to the module."""
        known = f"{_FLAGS}c:m:"
        try:
            options, _ = getopt.getopt(words[:1], known)
            rest = words[1:]
        except getopt.GetoptError:
            options, _ = getopt.getopt(words[:2], known)
            rest = words[2:]
        for option, value in options:
            if option in ("-c", "-m"):
                self.kind = option
                return [value, *rest]
            self.flags.append(option + value)
        return rest

    def prepare(self) -> None:
        """Does what every episode would do alike. Call it in the working folder."""
        sys.argv = self._argv
        adds_to_path = not {"-I", "-P"}.intersection(self.flags) and not getattr(sys.flags, "safe_path", False)
        if adds_to_path:
            del sys.path[0]  # that of our own `-c`
        if not self.kind and os.path.isdir(self.target):
            sys.path.insert(0, os.path.abspath(self.target))
            return
        if self.kind == "-m":
            first = os.getcwd()
        elif self.kind == "-c":
            first = ""
            self._code = compile(self.target, "<string>", "exec", dont_inherit=True)
        else:
            first = os.path.dirname(os.path.realpath(self.target))
            with open(self.target, "rb") as script:
                self._code = compile(script.read(), os.path.abspath(self.target), "exec", dont_inherit=True)
        if adds_to_path:
            sys.path.insert(0, first)

    def run(self) -> None:
        main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins)
        sys.modules["__main__"] = main
        if self._code is None:
            is_module = self.kind == "-m"
            # This is what the interpreter calls. `run_module` would take `__main__` away from threads that outlive it.
            runpy._run_module_as_main(self.target if is_module else "__main__", is_module)  # type: ignore[attr-defined]
            return
        if not self.kind:
            script = self._code.co_filename
            vars(main).update(__file__=script, __cached__=None, __loader__=SourceFileLoader("__main__", script))
        exec(self._code, vars(main))
