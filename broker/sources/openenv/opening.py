"""What a row says of its episode's start: the reset's arguments, and how the model learns the first observation.

`datasets` and pandas give each row the keys of all rows, fill the gaps with null, and make floats of the numbers there.
"""

from dataclasses import dataclass
from typing import Any, Self

from broker.episodes import EpisodeFailed, Kind
from broker.rows.first_observation import DIGEST, OBSERVE, RESET, digest_of
from broker.rows.row import Row

_WHOLE_NUMBERS = ("seed", "index")


@dataclass(frozen=True, slots=True)
class Opening:
    options: dict[str, Any]
    offers_observe: bool = False
    digest: object = None

    @classmethod
    def of_row(cls, raw: bytes) -> Self:
        data = Row.parse(raw).data
        return cls(_options(data.get(RESET)), data.get(OBSERVE) == 1, data.get(DIGEST))

    def check(self, first_observation: str) -> None:
        """The model would answer the question in its prompt, and be scored on another."""
        if self.digest and self.digest != digest_of(first_observation):
            raise EpisodeFailed(
                Kind.BAD_ROW,
                "the episode's first observation is not the one in the row's prompt. If the environment has changed, "
                "export the rows again. If one seed does not always give the same, export them with --observe. "
                f"It is now {first_observation:.500}",
            )


def _options(given: object) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, dict):
        raise EpisodeFailed(Kind.BAD_ROW, f'the row\'s "{RESET}" must be an object of arguments for the reset.')
    options = _without_nulls(given)
    for name in _WHOLE_NUMBERS:
        number = options.get(name)
        if isinstance(number, float) and number.is_integer():
            options[name] = int(number)
    return options


def _without_nulls(options: dict[str, Any]) -> dict[str, Any]:
    """A null would replace the reset's default."""
    given = {name: value for name, value in options.items() if value is not None}
    return {name: _without_nulls(value) if isinstance(value, dict) else value for name, value in given.items()}
