"""Other people's text, made safe to show."""


def printable(text: str) -> str:
    """One line in which nothing can move a terminal's cursor or start another log entry."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}".removesuffix(": ")
