# episode-broker check guess.py
from broker.sources import Environment, tool


class Guess(Environment):
    tasks = {"train": [{"prompt": "Find my number, from 0 to 99.", "secret": n} for n in range(100)]}
    tries, found = 0, False

    @tool
    def guess(self, number: int) -> str:
        """Guess the number."""
        self.tries += 1
        self.found |= number == self.task["secret"]
        return "right" if self.found else "higher" if number < self.task["secret"] else "lower"

    def score(self, reply: str) -> float:
        return 1 / self.tries if self.found else 0.0
