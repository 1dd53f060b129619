"""The toy: a Llama of two layers, whose tokens are the game's words. It writes one word a turn.

A number is a guess, and any other word ends the rollout. What it writes depends on a seed and on the rollout's place in
its batch, and never on the order in which replies come.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from random import Random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils import parameters_to_vector
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from examples.train.game import GUESS, HIGHER, LOWER, NUMBERS, PROMPT, RIGHT
from examples.train.trl_facade import Call, Json, Turn

END = "<end>"
_PAD = "<pad>"
_UNKNOWN = "<unknown>"
_WIDTH = 128


def _new_tokenizer() -> PreTrainedTokenizerFast:
    words = dict.fromkeys([_PAD, _UNKNOWN, END, HIGHER, LOWER, RIGHT, *map(str, NUMBERS), *PROMPT.split()])
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, _UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=_PAD, unk_token=_UNKNOWN, eos_token=END)


TOKENIZER = _new_tokenizer()


def new_model(seed: int) -> LlamaForCausalLM:
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=len(TOKENIZER),
        hidden_size=_WIDTH,
        intermediate_size=2 * _WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=TOKENIZER.eos_token_id,
        pad_token_id=TOKENIZER.pad_token_id,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def hash_of_weights(model: LlamaForCausalLM) -> str:
    weights = parameters_to_vector(model.parameters()).detach().numpy()
    return hashlib.blake2b(weights.tobytes(), digest_size=4).hexdigest()


def turn_of(token: int, logprob: float) -> Turn:
    word = TOKENIZER.convert_ids_to_tokens(token)
    action = Call(GUESS.name, json.dumps({"number": int(word)})) if word.isdigit() else word
    return Turn([token], [logprob], action)


class WordPolicy:
    """Good for one batch, since it remembers what the model gave for each context."""

    def __init__(self, model: LlamaForCausalLM, seed: str) -> None:
        self._model = model
        self._seed = seed
        self._chances: dict[tuple[int, ...], list[float]] = {}

    def encode_prompt(self, row: Json) -> list[int]:
        [message] = row["responses_create_params"]["input"]
        return TOKENIZER.encode(message["content"])

    def encode_output(self, output: str) -> list[int]:
        return TOKENIZER.encode(output)

    async def next_turn(self, tokens: Sequence[int], place: int) -> Turn:
        chances = self._chances_after(tuple(tokens))
        random = Random(f"{self._seed}, rollout {place}, token {len(tokens)}")
        [token] = random.choices(range(len(chances)), chances)
        return turn_of(token, math.log(chances[token]))

    @torch.no_grad()
    def _chances_after(self, context: tuple[int, ...]) -> list[float]:
        """One context at a time: in a batch, rounding would depend on which others happened to be waiting."""
        if context not in self._chances:
            logits = self._model(torch.tensor([context])).logits[0, -1]
            self._chances[context] = logits.softmax(-1).tolist()
        return self._chances[context]
