"""The half of `make nemo-rl` that runs in NeMo RL's Python, and so imports nothing of ours.

It takes NeMo RL's path from a config to a batch of rollouts, without the trainer and vLLM, which need GPUs. It writes
what came of that as JSON, and keeps Gym up until its input ends.
"""

import argparse
import asyncio
import contextlib
import copy
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import ray
from nemo_rl.algorithms.grpo import MasterConfig
from nemo_rl.data.collate_fn import rl_collate_fn
from nemo_rl.data.utils import setup_response_data
from nemo_rl.distributed.batched_data_dict import BatchedDataDict
from nemo_rl.distributed.ray_actor_environment_registry import ACTOR_ENVIRONMENT_REGISTRY
from nemo_rl.environments.nemo_gym import setup_nemo_gym_config, spinup_nemo_gym_actor
from nemo_rl.experience.rollouts import run_async_nemo_gym_rollout, run_nemo_gym_rollout_sync
from nemo_rl.utils.config import load_config, parse_hydra_overrides, register_omegaconf_resolvers
from omegaconf import OmegaConf
from transformers import ByT5Tokenizer

SIBLINGS = 2
JOINED = 4
TOKENIZER = ByT5Tokenizer()
"""It reads bytes, as the scripted model writes them, and so needs no download."""


def load(path: str, overrides: list[str]) -> MasterConfig:
    register_omegaconf_resolvers()
    loaded = parse_hydra_overrides(load_config(path), overrides)
    config = MasterConfig(**OmegaConf.to_container(loaded, resolve=True))
    setup_nemo_gym_config(config, TOKENIZER)
    return config


def start_gym(config: MasterConfig, model_url: str):
    # NeMo RL would build the actor an environment with CUDA in it.
    ACTOR_ENVIRONMENT_REGISTRY["nemo_rl.environments.nemo_gym.NemoGym"] = sys.executable
    return spinup_nemo_gym_actor(
        config.env,
        [model_url],
        config.policy["model_name"],
        tokenizer=TOKENIZER,
        enable_router_replay=False,
        routed_experts_dtype="int16",
        use_fastokens=False,
    )


def groups_of(rows: list[dict]) -> BatchedDataDict:
    return rl_collate_fn(rows).repeat_interleave(SIBLINGS)


def spoiled(row: dict) -> dict:
    row = copy.deepcopy(row)
    row["extra_env_info"]["task_id"] = "no-such-task"
    return row


def agent_of(row: dict) -> str:
    return row["extra_env_info"]["agent_ref"]["name"]


def columns(batch: BatchedDataDict) -> dict[str, list]:
    names = [name for name in batch if name in ("total_reward", "mask_sample") or name.startswith("reward/")]
    return {name: batch[name].tolist() for name in names}


async def group_by_group(batch: BatchedDataDict, **how) -> BatchedDataDict:
    """As async GRPO does: each group is processed alone, and they are joined for the step."""
    results = run_async_nemo_gym_rollout(input_batch=batch, num_generations=SIBLINGS, **how)
    return BatchedDataDict.from_batches([result.final_batch async for result in results])


def play(config: MasterConfig, gym) -> dict:
    train, validation = setup_response_data(TOKENIZER, config.data, env_configs=None)
    rows = [validation[index] for index in range(len(validation))]
    mixed = [train[index] for index in range(len(train))]
    generation = config.policy["generation"]
    how = {
        "policy_generation": SimpleNamespace(cfg=generation),
        "generation_config": generation,
        "tokenizer": TOKENIZER,
        "task_to_env": {"nemo_gym": gym},
        "log_full_result_tables": False,
    }
    # The bad group comes first, before any verdict could have told the broker the reward's components.
    joined = asyncio.run(group_by_group(groups_of([spoiled(mixed[0]), *mixed[:JOINED]]), **how))
    step = run_nemo_gym_rollout_sync(input_batch=groups_of([*rows, spoiled(rows[0])]), **how)
    return {
        "train_agents": [agent_of(row) for row in mixed],
        "prompts_per_step": config.grpo.num_prompts_per_step,
        "task_ids": [row["extra_env_info"]["task_id"] for row in rows for _ in range(SIBLINGS)],
        "step": columns(step.final_batch),
        "joined": columns(joined),
        "metrics": {name: value for name, value in step.rollout_metrics.items() if name.endswith("/mean")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--config", "--ray", "--model", "--output"):
        parser.add_argument(name, required=True)
    arguments, overrides = parser.parse_known_args()
    config = load(arguments.config, overrides)
    ray.init(arguments.ray)
    gym = start_gym(config, arguments.model)
    try:
        draft = Path(f"{arguments.output}.draft")
        draft.write_text(json.dumps(play(config, gym)))
        draft.replace(arguments.output)
        with contextlib.suppress(KeyboardInterrupt):
            sys.stdin.read()
    finally:
        ray.get(gym.shutdown.remote())


if __name__ == "__main__":
    main()
