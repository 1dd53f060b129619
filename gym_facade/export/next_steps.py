"""The commands that run an export, under Gym alone and under NeMo RL, ready to paste."""

import shlex
from collections.abc import Mapping

from broker.console.text import printable
from gym_facade.export.gym_version import IN_NEMO_RL, Gym
from gym_facade.export.names import NEMO_RL_CONFIG, Names
from gym_facade.export.nemo_rl_config import MODEL, SCRIPT
from gym_facade.export.splits import TRAIN, VALIDATION, Data


def next_steps(flows: list[Names], parts: list[Names], gym: Gym, data: Mapping[str, Data]) -> str:
    paragraphs = [_under_gym(flow, [part.in_flow(flow) for part in parts], gym, data) for flow in flows]
    paragraphs.append(_under_nemo_rl(flows[0], gym, data))
    return "\n\n".join("\n  ".join(map(printable, lines)) for lines in paragraphs)


def _under_gym(names: Names, parts: list[Names], gym: Gym, data: Mapping[str, Data]) -> list[str]:
    tried = data.get(VALIDATION) or data.get(TRAIN)
    rows = f"{names.folder}/{names.rows(tried.split)}" if tried else "ROWS"
    if names.typed:
        heading = "Or with Gym's typed flow:"
        routes = ",".join(f"{part.bundle}:{part.environment}" for part in parts)
        routing = f" '+environment_server_routes={{{routes}}}'"
    else:
        heading = f"Run it with Gym, from {shlex.quote(str(gym.root))}:"
        routing = f" --agent {parts[0].agent}" if len(parts) == 1 else ""  # each row names its own
    return [
        heading,
        f"gym env start --config {names.folder}/{names.config} --config YOUR_MODEL.yaml",
        f"gym eval run --no-serve{routing} -i {rows} -o rollouts.jsonl",
    ]


def _under_nemo_rl(names: Names, gym: Gym, data: Mapping[str, Data]) -> list[str]:
    if not gym.is_within_reach_of_nemo_rl:
        return [
            f"NeMo RL finds a server for Gym {gym.series} only in its checkout. To train, export into {IN_NEMO_RL}."
        ]
    command = shlex.join(["uv", "run", "python", SCRIPT, "--config", str(gym.root / names.folder / NEMO_RL_CONFIG)])
    if not gym.in_checkout:
        command = f"NEMO_GYM_EXTRA_ROOTS={shlex.quote(str(gym.root))} {command}"
    if TRAIN not in data:
        command += " data.train.data_path=ROWS"
    return [f"Train {MODEL} on it, from NeMo RL's checkout:", command]
