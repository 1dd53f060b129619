"""Proves, with the installed TRL and a real facade, that a masked rollout changes nothing in a step's gradient.

The facade masks a rollout whose row names no task. A step with such rollouts must equal a step without them.
"""

from collections.abc import Sequence

import torch
from torch.nn.utils import parameters_to_vector

from broker.episodes import BrokerError
from examples.train.game import GUESSES, NUMBERS
from examples.train.grpo import Batch, run_grpo
from examples.train.model import TOKENIZER, WordPolicy, new_model, turn_of
from examples.train.trl_facade import Json, Turn, as_prompts, play_batch

_GROUP = 4
_ROUNDING = 1e-6


class _GuessesItsPlace(WordPolicy):
    """So one rollout wins and the others lose, which gives a gradient."""

    async def next_turn(self, tokens: Sequence[int], place: int) -> Turn:
        return turn_of(TOKENIZER.convert_tokens_to_ids(str(NUMBERS[place])), logprob=0.0)


def check_masks(url: str, row: Json) -> None:
    """`row` is the task whose secret is the first number."""
    good, bad = as_prompts([row, row | {"split": "no such split"}])
    policy = _GuessesItsPlace(new_model(0), seed="")
    scored = play_batch(url, policy, [good, good], max_turns=GUESSES)
    # Half of the first group is masked, and all of the second.
    mixed = play_batch(url, policy, [good, good, bad, bad] + [bad] * _GROUP, max_turns=GUESSES)
    masked = play_batch(url, policy, [bad] * _GROUP, max_turns=GUESSES)
    left_in_loss = mixed | {"env_mask": [mask if any(mask) else [1] * len(mask) for mask in mixed["env_mask"]]}
    left_in_baseline = mixed | {"reward": [reward or 0.0 for reward in mixed["reward"]]}

    expected = _gradient(scored, group=2)
    claims = {
        "masked rollouts leave the gradient as it is": _same(_gradient(mixed, _GROUP), expected),
        "a wholly masked batch has no gradient": not _gradient(masked, _GROUP).any(),
        "a reward of None alone changes the gradient": not _same(_gradient(left_in_loss, _GROUP), expected),
        "an env_mask of zeros alone changes the gradient": not _same(_gradient(left_in_baseline, _GROUP), expected),
    }
    for claim, holds in claims.items():
        if not holds:
            raise BrokerError(f"it is not true that {claim}. Use the TRL that examples/train/requirements.txt names.")


def _gradient(batch: Batch, group: int) -> torch.Tensor:
    """How far one step of plain gradient descent moves a new model."""
    model = new_model(0)
    before = parameters_to_vector(model.parameters())
    prompts = [""] * (len(batch["reward"]) // group)
    run_grpo(model, prompts, lambda *_: batch, group=group, max_steps=1, optim="sgd", learning_rate=1, max_grad_norm=0)
    return before - parameters_to_vector(model.parameters())


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.allclose(one, other, atol=_ROUNDING)
