"""Splits an instruction's text into words, as Docker or its shell would. What only a real shell can do is refused."""

import json
import re
import shlex
from collections.abc import Mapping

from broker.sandbox.fork.steps import CannotFollow

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""")
_COMMENT = re.compile(r"(^|\s)#.*")
_SEPARATOR = re.compile(r"&&|;")
_OPERATOR = re.compile(r"""[|&<>()'"]""")
_SUBSTITUTION = re.compile(r"\$\(|`")
_PATTERN = re.compile(r"[*?\[]")
_VARIABLE = r"\$(?:\{[^}]*\}?|\w+|[@*#?$!-])"
"""Any other `$` is text."""
_KNOWN_FORM = re.compile(r"""\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?::([-+])([^{}]*))?\})""")
_PIECE = re.compile(rf"""{_QUOTED.pattern}|{_VARIABLE}|['"]""", re.ASCII)
_PIECE_IN_DOUBLE_QUOTES = re.compile(rf"""\\["$\\]|{_VARIABLE}""", re.ASCII)
_WORD = re.compile(rf"(?:{_QUOTED.pattern}|{_VARIABLE}|\S)+", re.ASCII)
_SHELL_PIECE = re.compile(rf"{_QUOTED.pattern}|{_VARIABLE}|(?<!\S)~[^\s/]*", re.ASCII)


def listed(text: str) -> list[str] | None:
    """The words of an instruction that is written as a JSON list."""
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, list) and all(isinstance(word, str) for word in value) else None


def words(text: str, variables: Mapping[str, str]) -> list[str]:
    return [expanded(word, variables) for word in _WORD.findall(text)]


def expanded(text: str, variables: Mapping[str, str]) -> str:
    """With its variables' values, and without its quotes."""

    def replace(found: re.Match[str]) -> str:
        piece = found[0]
        if piece in ("'", '"'):
            raise CannotFollow(f"a {piece} is never closed. Close it, or write \\{piece}")
        match piece[0]:
            case "\\":
                return piece[1]
            case "'":
                return piece[1:-1]
            case '"':
                return _PIECE_IN_DOUBLE_QUOTES.sub(replace, piece[1:-1])
        return _value(piece, variables)

    return _PIECE.sub(replace, text)


def names_in(text: str) -> list[str]:
    """Of the variables that it uses."""
    pieces = [piece for piece in _PIECE.findall(text) if piece[0] in '$"']
    return re.findall(r"(?<!\\)\$\{?([\w@*]+)", " ".join(pieces))


def assignments(text: str, variables: Mapping[str, str]) -> dict[str, str]:
    written = _WORD.findall(text)
    pairs = [word.split("=", 1) for word in written] if "=" in written[0] else [text.split(None, 1)]
    if any(len(pair) < 2 for pair in pairs):
        raise CannotFollow("one of its words has no `=`. Write NAME=VALUE, and quote a value with spaces")
    return {expanded(name, variables): expanded(value, variables) for name, value in pairs}


def commands(text: str) -> list[str]:
    """The commands that `&&` or `;` join in a shell's line."""
    unquoted = _COMMENT.sub("", _QUOTED.sub(lambda quoted: "_" * len(quoted[0]), text))
    text = text[: len(unquoted)]
    special = _SUBSTITUTION.search(text) or _OPERATOR.search(_SEPARATOR.sub("", unquoted))
    if special:
        raise CannotFollow(
            f"there is no shell to act on {special[0]}. Quote it if it is part of a word, or leave it out"
        )
    found = [text[each.start() : each.end()].strip() for each in re.finditer(r"[^&;]+", unquoted)]
    return [command for command in found if command]


def shell_words(command: str, variables: Mapping[str, str]) -> list[str]:
    """Unlike Docker, a shell expands `~`, and splits a value that is not quoted."""

    def replace(found: re.Match[str]) -> str:
        piece = found[0]
        if piece == "~":
            return shlex.quote(variables["HOME"])
        if piece[0] == "~":
            raise CannotFollow(f"{piece} is not expanded. Write the path in full")
        if piece[0] == "$":
            return re.sub(r"[^\s*?\[\]]+", lambda part: shlex.quote(part[0]), _value(piece, variables))
        return piece

    return words(_SHELL_PIECE.sub(replace, command), variables)


def has_quoted_pattern(command: str) -> bool:
    return any(_PATTERN.search(quoted) for quoted in _QUOTED.findall(command))


def has_bare_pattern(command: str) -> bool:
    return bool(_PATTERN.search(_QUOTED.sub("", command)))


def _value(variable: str, variables: Mapping[str, str]) -> str:
    known = _KNOWN_FORM.fullmatch(variable)
    if not known:
        raise CannotFollow(
            f"{variable} is not expanded: only $A, ${{A}}, ${{A:-b}} and ${{A:+b}} are. "
            "Use one of those, or write \\$ for a dollar sign"
        )
    bare, braced, sign, word = known.groups()
    value = variables.get(bare or braced, "")
    if sign == ("+" if value else "-"):
        return expanded(word, variables)
    return value
