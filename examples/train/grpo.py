"""TRL's `GRPOTrainer`, set up for a toy on a CPU."""

import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from datasets import Dataset
from transformers import LlamaForCausalLM, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from examples.train.model import TOKENIZER
from examples.train.trl_facade import facade_reward

Batch = dict[str, list[Any]]
RolloutFunc = Callable[[list[str], GRPOTrainer], Batch]


def run_grpo(
    model: LlamaForCausalLM, prompts: Sequence[str], rollout_func: RolloutFunc, *, group: int, **settings: Any
) -> None:
    """Each step plays a group of rollouts for every prompt. `settings` are `GRPOConfig`'s."""
    with tempfile.TemporaryDirectory(prefix="episode-broker-trl-") as unused:
        config = GRPOConfig(
            output_dir=unused,
            num_generations=group,
            per_device_train_batch_size=group * len(prompts),
            scale_rewards="none",
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            report_to="none",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            **settings,
        )
        trainer = GRPOTrainer(
            model,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            processing_class=TOKENIZER,
            rollout_func=rollout_func,
            reward_funcs=facade_reward,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
