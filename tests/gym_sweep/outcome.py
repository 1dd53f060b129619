"""How one server came out of the sweep, and the counts of them all."""

from collections import Counter
from dataclasses import dataclass, field

EQUAL = "equal"
UNSCORED = "fails alike"
REFUSED = "refused"
NOT_STARTED = "does not start"
DIFFERS = "DIFFERS"

_SHOWN = 6


@dataclass
class Outcome:
    name: str
    kind: str
    cause: str = ""
    """One of a few, to count by."""
    details: list = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)

    def __str__(self):
        heading = f"{self.name:<46} {_titled(self.kind, self.cause)}"
        if self.counts:
            heading += f" ({_listed(self.counts)})"
        lines = [f"    {detail}" for detail in self.details[:_SHOWN]]
        if len(self.details) > _SHOWN:
            lines.append(f"    and {len(self.details) - _SHOWN} more")
        return "\n".join([heading, *lines])


def summary(outcomes):
    kinds = Counter(_titled(each.kind, each.cause) for each in outcomes)
    lines = [f"{count:>4} {title}" for title, count in sorted(kinds.items())]
    counts = Counter()
    for each in outcomes:
        counts.update(each.counts)
    return "\n".join([f"{len(outcomes):>4} servers", *lines, f"Compared: {_listed(counts) or 'nothing'}"])


def passed(outcomes):
    kinds = {each.kind for each in outcomes}
    return EQUAL in kinds and DIFFERS not in kinds


def _titled(kind, cause):
    return f"{kind}: {cause}" if cause else kind


def _listed(counts):
    return ", ".join(f"{count} {what}" for what, count in counts.items())
