"""What stands in for pretraining: the model imitates a poor teacher, so that it starts out making legal guesses.

The teacher guesses at random, and heeds a hint only half of the time. No broker takes part.
"""

from random import Random

import torch
from transformers import LlamaForCausalLM

from examples.train.game import GUESSES, NUMBERS, PROMPT, RIGHT, hint
from examples.train.model import END, TOKENIZER

_STEPS = 200
_GAMES_A_STEP = 64
_LEARNING_RATE = 1e-3
_CHANCE_TO_HEED = 0.5
_NO_LABEL = -100


def warm_up(model: LlamaForCausalLM, seed: int) -> None:
    random = Random(seed)
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE)
    for _ in range(_STEPS):
        games = [_teachers_game(random) for _ in range(_GAMES_A_STEP)]
        batch = TOKENIZER(games, padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, _NO_LABEL)
        model(batch.input_ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _teachers_game(random: Random) -> str:
    secret = random.choice(NUMBERS)
    candidates = list(NUMBERS)
    words = [PROMPT]
    for _ in range(GUESSES):
        guess = random.choice(candidates)
        answer = hint(guess, secret)
        words += [str(guess), answer]
        if answer == RIGHT:
            break
        if random.random() < _CHANCE_TO_HEED:
            candidates = [number for number in candidates if hint(guess, number) == answer]
    return " ".join([*words, END])
