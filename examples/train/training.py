"""Measures the model, trains it and measures it again. Every rollout goes through the facade."""

from collections.abc import Sequence
from statistics import fmean

from rich.progress import Progress
from transformers import LlamaForCausalLM
from trl import GRPOTrainer

from broker.episodes import BrokerError
from examples.train.game import GUESSES
from examples.train.grpo import Batch, run_grpo
from examples.train.model import WordPolicy
from examples.train.results import Estimate
from examples.train.trl_facade import play_batch

GROUP = 8
_STEPS = 300
_LEARNING_RATE = 3e-4
_BATCHES_TO_MEASURE = 32
_STEPS_A_LINE = 25


class Training:
    def __init__(self, model: LlamaForCausalLM, url: str, prompts: list[str], seed: int, progress: Progress) -> None:
        self._model = model
        self._url = url
        self._prompts = prompts
        self._seed = seed
        self._progress = progress
        self.rollouts = 0
        self.failures: list[str] = []

    def measure(self, when: str) -> Estimate:
        """The mean reward, with every task played equally often."""
        bar = self._progress.add_task(f"Measuring {when}", total=_BATCHES_TO_MEASURE, reward="")
        rewards: list[float] = []
        for number in range(_BATCHES_TO_MEASURE):
            rewards += _scored(self._play(self._prompts * GROUP, f"{when} {number}"))
            self._progress.update(bar, advance=1, reward=f"{fmean(rewards):.2f}")
        return Estimate.of(rewards)

    def learn(self) -> list[float]:
        """Returns each step's mean reward."""
        bar = self._progress.add_task("Training", total=_STEPS, reward="")
        curve: list[float] = []

        def rollout_func(prompts: list[str], trainer: GRPOTrainer) -> Batch:
            batch = self._play(prompts, f"step {trainer.state.global_step}")
            curve.append(fmean(_scored(batch)))
            self._progress.update(bar, advance=1, reward=f"{curve[-1]:.2f}")
            if len(curve) % _STEPS_A_LINE == 0:
                lately = fmean(curve[-_STEPS_A_LINE:])
                self._progress.print(f"Up to step {len(curve):3} of {_STEPS}: mean reward {lately:.2f}")
            return batch

        settings = {"seed": self._seed, "max_steps": _STEPS, "learning_rate": _LEARNING_RATE}
        run_grpo(self._model, self._prompts, rollout_func, group=GROUP, **settings)
        return curve

    def _play(self, prompts: Sequence[str], name: str) -> Batch:
        policy = WordPolicy(self._model, f"seed {self._seed}, {name}")
        batch = play_batch(self._url, policy, prompts, max_turns=GUESSES)
        self.rollouts += len(prompts)
        self.failures += filter(None, batch["failure"])
        if not _scored(batch):  # TRL would go on, and with no broker each step waits a minute
            raise BrokerError(f"a whole batch was masked. The last cause: {self.failures[-1]}")
        return batch


def _scored(batch: Batch) -> list[float]:
    return [reward for reward in batch["reward"] if reward is not None]
