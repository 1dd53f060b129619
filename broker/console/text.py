"""Text for people to read: counts in words, and other people's text made safe to show."""


def left_out(size: int) -> str:
    return f"\n[{size:,} bytes left out]\n"


LONGEST_GAP = len(left_out(10**9))


def printable(text: str) -> str:
    """One line in which nothing can move a terminal's cursor or start another log entry."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def shortened(text: str, room: int) -> tuple[str, int]:
    """The text in at most `room` bytes, without its middle if need be, and how many bytes that takes."""
    size = len(text) if text.isascii() else len(text.encode())
    if size <= room:
        return text, size
    whole = text.encode()
    half = (room - LONGEST_GAP) // 2
    start = whole[:half].decode(errors="ignore")
    end = whole[len(whole) - half :].decode(errors="ignore")
    kept = len(start.encode()) + len(end.encode())
    gap = left_out(len(whole) - kept)
    return start + gap + end, kept + len(gap)
