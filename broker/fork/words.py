"""Splits an instruction's text into words, as Docker or its shell would. What only a real shell can do is refused."""

import json
import re
from collections.abc import Mapping

from dockerfile_parse.util import WordSplitter, extract_key_values  # type: ignore[import-untyped]

from broker.fork.steps import CannotFollow

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""")
_COMMENT = re.compile(r"(^|\s)#.*")
_SEPARATOR = re.compile(r"&&|;")
_OPERATOR = re.compile(r"""[|&<>()'"]""")
_SUBSTITUTION = re.compile(r"\$\(|`")
_WITH_FALLBACK = re.compile(r"\$\{(\w+):([-+])([^{}]*)\}")
_WITH_OTHER_MODIFIER = re.compile(r"\$\{\w*[^\w}]")


def listed(text: str) -> list[str] | None:
    """The words of an instruction that is written as a JSON list."""
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, list) and all(isinstance(word, str) for word in value) else None


def words(text: str, variables: Mapping[str, str]) -> list[str]:
    return list(WordSplitter(_with_plain_variables(text, variables), envs=variables).split())


def expanded(text: str, variables: Mapping[str, str]) -> str:
    return str(WordSplitter(_with_plain_variables(text, variables), envs=variables).dequote())


def assignments(text: str, variables: Mapping[str, str]) -> dict[str, str]:
    try:
        return dict(extract_key_values(True, {}, variables, _with_plain_variables(text, variables)))
    except ValueError:
        raise CannotFollow("one of its words has no `=`. Write NAME=VALUE, and quote a value with spaces") from None


def commands(text: str, variables: Mapping[str, str]) -> list[list[str]]:
    """The commands that `&&` or `;` join in a shell's line."""
    unquoted = _COMMENT.sub("", _QUOTED.sub(lambda quoted: "_" * len(quoted[0]), text))
    text = text[: len(unquoted)]
    special = _SUBSTITUTION.search(text) or _OPERATOR.search(_SEPARATOR.sub("", unquoted))
    if special:
        raise CannotFollow(
            f"there is no shell to act on {special[0]}. Quote it if it is part of a word, or leave it out"
        )
    found = []
    start = 0
    for separator in _SEPARATOR.finditer(f"{unquoted};"):
        found.append(words(text[start : separator.start()], variables))
        start = separator.end()
    return [command for command in found if command]


def _with_plain_variables(text: str, variables: Mapping[str, str]) -> str:
    """The parser knows `$NAME` and `${NAME}`, and would misread any other form."""

    def choose(found: re.Match[str]) -> str:
        name, sign, word = found.groups()
        if sign == "-":
            return f"${{{name}}}" if variables.get(name) else word
        return word if variables.get(name) else ""

    text = _WITH_FALLBACK.sub(choose, text)
    if _WITH_OTHER_MODIFIER.search(text):
        raise CannotFollow("of the forms of ${...}, only ${A}, ${A:-b} and ${A:+b} are expanded. Use one of those")
    return text
