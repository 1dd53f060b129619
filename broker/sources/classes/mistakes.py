"""What is wrong with a user's class, and where."""

import inspect
import traceback
from typing import Any

from broker.console.text import describe
from broker.episodes import BrokerError
from broker.sources.python.own_modules import is_users


def mistake(where: Any, problem: str) -> BrokerError:
    """`where` is the class or one of its methods, and `problem` ends with the fix."""
    return BrokerError(f"{place_of(where)}: {problem}")


def place_of(defined: Any) -> str:
    if code := getattr(inspect.unwrap(defined), "__code__", None):
        return f"{code.co_filename}:{code.co_firstlineno}"
    try:
        return f"{inspect.getfile(defined)}:{inspect.getsourcelines(defined)[1]}"
    except (OSError, TypeError):  # its file is on another host
        return f"{defined.__module__}.{defined.__qualname__}"


def located(error: BaseException) -> str:
    """The error, and the last line of the user's own that led to it."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if is_users(each.filename)]
    return f"{describe(error)}, at {frames[-1].filename}:{frames[-1].lineno}" if frames else describe(error)
