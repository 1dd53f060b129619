"""The random generators that libraries make as they are imported. Each that had no seed gets a new one in each fork.

Python does that itself for the functions of `random`. OpenSSL and `tempfile` notice the new process id, and `secrets`
and `uuid4` ask the kernel every time.
"""

from __future__ import annotations

import contextlib
import gc
import random
import sys
from collections.abc import Iterator
from typing import Any


class Generators:
    def __init__(self) -> None:
        self._unseeded: dict[int, random.Random] = {}

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        plain = random.Random.seed

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            plain(generator, a, version)
            if a is None:
                self._unseeded[id(generator)] = generator
            else:
                self._unseeded.pop(id(generator), None)

        random.Random.seed = seed  # type: ignore[assignment, method-assign]
        try:
            yield
        finally:
            random.Random.seed = plain  # type: ignore[method-assign]

    def hazard(self) -> str:
        """Nothing tells whether one of NumPy's had a seed, so only its global one is allowed."""
        numpy = sys.modules.get("numpy.random")
        if numpy is None:
            return ""
        gc.collect()
        found = sum(issubclass(type(each), numpy.BitGenerator) for each in gc.get_objects())
        return "a library makes a NumPy generator as it is imported" if found > 1 else ""

    def reseed(self) -> None:
        for generator in self._unseeded.values():
            generator.seed()
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
