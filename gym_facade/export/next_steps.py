"""The commands that run an export, under Gym alone and under NeMo RL, ready to paste."""

import shlex

from broker.console.text import printable
from gym_facade.export.gym_version import IN_NEMO_RL, Gym
from gym_facade.export.names import NEMO_RL_CONFIG, Names
from gym_facade.export.nemo_rl_config import MODEL, SCRIPT
from gym_facade.export.splits import TRAIN, VALIDATION, Splits


def next_steps(flows: list[Names], gym: Gym, splits: Splits) -> str:
    paragraphs = [_under_gym(names, gym, splits) for names in flows]
    paragraphs.append(_under_nemo_rl(flows[0], gym, splits))
    return "\n\n".join("\n  ".join(map(printable, lines)) for lines in paragraphs)


def _under_gym(names: Names, gym: Gym, splits: Splits) -> list[str]:
    split = splits.roles.get(VALIDATION) or splits.roles.get(TRAIN)
    rows = f"{names.folder}/{names.rows(split)}" if split else "ROWS"
    if names.typed:
        heading = "Or with Gym's typed flow:"
        routing = f"'+environment_server_routes={{{names.server}:{names.environment}}}'"
    else:
        heading = f"Run it with Gym, from {shlex.quote(str(gym.root))}:"
        routing = f"--agent {names.agent}"
    return [
        heading,
        f"gym env start --config {names.folder}/{names.config} --config YOUR_MODEL.yaml",
        f"gym eval run --no-serve {routing} -i {rows} -o rollouts.jsonl",
    ]


def _under_nemo_rl(names: Names, gym: Gym, splits: Splits) -> list[str]:
    if not gym.is_within_reach_of_nemo_rl:
        return [
            f"NeMo RL finds a server for Gym {gym.series} only in its checkout. To train, export into {IN_NEMO_RL}."
        ]
    command = shlex.join(["uv", "run", "python", SCRIPT, "--config", str(gym.root / names.folder / NEMO_RL_CONFIG)])
    if not gym.in_checkout:
        command = f"NEMO_GYM_EXTRA_ROOTS={shlex.quote(str(gym.root))} {command}"
    if TRAIN not in splits.roles:
        command += " data.train.data_path=ROWS"
    return [f"Train {MODEL} on it, from NeMo RL's checkout:", command]
