"""The task: find a number in a few guesses, each answered with a hint. Every task has the same prompt.

episode-broker serve python:examples.train.game:Guess
"""

from fractions import Fraction

from broker.episodes import Answer, Catalog, Output, Task, Tool, Verdict
from broker.sources import BadArguments, Episode, Source, parse_arguments

SOURCE = f"python:{__name__}:Guess"
NUMBERS = range(8)
GUESSES = 3
PROMPT = f"Find my number from {NUMBERS[0]} to {NUMBERS[-1]}"
HIGHER = "higher"
LOWER = "lower"
RIGHT = "right"
GUESS = Tool(
    "guess",
    f"Says whether my number is higher or lower. You have {GUESSES} guesses.",
    {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]},
)

BLIND_BEST = Fraction(GUESSES, len(NUMBERS))
"""The best mean reward of a policy that ignores the hints.

Its guesses cannot depend on the secret, and each of them wins one task at most.
"""


def hint(guess: int, secret: int) -> str:
    if guess == secret:
        return RIGHT
    return HIGHER if guess < secret else LOWER


class Game(Episode):
    tools = (GUESS,)

    def __init__(self, secret: int) -> None:
        self._secret = secret
        self._guesses: list[int] = []

    async def call(self, tool: str, arguments: bytes) -> Output:
        number = parse_arguments(arguments).get("number")
        if type(number) is not int:
            raise BadArguments('"number" must be an integer.')
        if len(self._guesses) == GUESSES:
            return Output("You have no guesses left.", is_error=True)
        self._guesses.append(number)
        return Output(hint(number, self._secret))

    async def score(self, answer: Answer) -> Verdict:
        return Verdict(float(self._secret in self._guesses))


class Guess(Source):
    """A task's index is its secret, so a replayed episode has the same one."""

    async def open(self) -> Catalog:
        return Catalog([Task("train", secret, f"secret-{secret}", PROMPT) for secret in NUMBERS])

    async def start(self, task: Task) -> Game:
        return Game(task.index)
