"""Tasks that are drawn with `random` must be the same on every worker, and in every run."""

import contextlib
import random
from collections.abc import Iterator


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    before = random.getstate()
    random.seed(0)
    try:
        yield
    finally:
        random.setstate(before)
