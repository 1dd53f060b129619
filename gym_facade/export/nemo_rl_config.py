"""A whole config for NeMo RL's GRPO: a stock recipe, with only what this export needs changed."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gym_facade.export.names import Names
from gym_facade.export.server_block import PER_HOST_LIMIT, TOTAL_LIMIT
from gym_facade.export.splits import TRAIN, VALIDATION, Data
from gym_facade.export.yaml_text import MISSING, dump, literal

SCRIPT = "examples/nemo_gym/run_grpo_nemo_gym.py"
MODEL = "Qwen/Qwen3-4B-Instruct-2507"
"""The recipe's own model needs a parser that vLLM does not ship."""

_TOOL_PARSER = "hermes"
_RECIPE = "examples/nemo_gym/grpo_workplace_assistant_nemotron_nano_v2_9b.yaml"
_RECIPES_PROMPTS = 64
_MODEL_CONFIG = "responses_api_models/vllm_model/configs/vllm_model_for_training.yaml"
_LEAST_STEPS = 100
"""The recipe trains for one epoch, which for a small bundle is one step."""


def nemo_rl_config(names: Names, folder: Path, data: Mapping[str, Data], replicas: int | None) -> str:
    sections: dict[str, dict[str, Any]] = {
        "Start training from NeMo RL's checkout, where this recipe is. It asks for one node with 8 GPUs.": {
            "defaults": f"${{oc.env:PWD}}/{_RECIPE}"
        },
        "Another model may need another of vLLM's tool parsers.": {"policy": _policy()},
        "NeMo RL drops a batch that the rows cannot fill.": {"grpo": _grpo(data)},
        "The rows are named in full, so export again if the folder moves.": {"data": _data(names, folder, data)},
        "NeMo RL's limits on connections would beat those in Gym's config.": {"env": _env(names, folder, replicas)},
        "Training resumes from whatever is in checkpoint_dir.": _outputs(names, data),
    }
    return "\n".join(f"# {comment}\n{dump(table)}" for comment, table in sections.items())


def _policy() -> dict[str, Any]:
    chat = {"enable_auto_tools": True, "tool_parser": _TOOL_PARSER}
    return {
        "model_name": MODEL,
        "megatron_cfg": {"moe_per_layer_logging": False},  # NeMo RL's schema demands it, and the recipe lacks it
        "generation": {"vllm_cfg": {"http_server_serving_chat_kwargs": chat}},
    }


def _grpo(data: Mapping[str, Data]) -> dict[str, Any]:
    rows = data[TRAIN].rows if TRAIN in data else 0
    prompts = min(rows or _RECIPES_PROMPTS, _RECIPES_PROMPTS)
    grpo: dict[str, Any] = {"num_prompts_per_step": prompts}
    if rows:
        grpo["max_num_epochs"] = math.ceil(_LEAST_STEPS / (rows // prompts))
    if VALIDATION not in data:
        grpo |= {"val_period": 0, "val_at_start": False, "val_at_end": False}
    return grpo


def _data(names: Names, folder: Path, data: Mapping[str, Data]) -> dict[str, Any]:
    paths = {role: {"data_path": literal(str(folder / names.rows(each.split)))} for role, each in data.items()}
    default = {"dataset_name": "NemoGymDataset", "processor": "nemo_gym_data_processor", "env_name": "nemo_gym"}
    return {TRAIN: {"data_path": MISSING}, VALIDATION: None, **paths, "default": default}


def _env(names: Names, folder: Path, replicas: int | None) -> dict[str, Any]:
    paths = [_MODEL_CONFIG, literal(str(folder / names.config))]
    gym: dict[str, Any] = {PER_HOST_LIMIT: 0, TOTAL_LIMIT: 0, "config_paths": paths}
    if replicas:
        gym["config_paths"] = None  # NeMo RL refuses the recipe's beside shards
        gym["shards"] = [{"name": names.server, "replicas": replicas, "config_paths": paths}]
    return {"should_use_nemo_gym": True, "should_mask_flagged_samples": True, "nemo_gym": gym}


def _outputs(names: Names, data: Mapping[str, Data]) -> dict[str, Any]:
    checkpointing: dict[str, Any] = {"checkpoint_dir": f"results/{names.server}"}
    if VALIDATION not in data:
        checkpointing["metric_name"] = None  # the recipe ranks checkpoints by their validation
    logger = {"log_dir": f"logs/{names.server}", "wandb_enabled": False, "tensorboard_enabled": True}
    return {"checkpointing": checkpointing, "logger": logger}
