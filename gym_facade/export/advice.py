"""What `export` prints: what it wrote, how to run it, and the lines for a NeMo RL config."""

import json
import shlex
from pathlib import Path

from broker.console.text import printable
from gym_facade.export.data import data_file
from gym_facade.export.server import Names

_RUN = """\
Run it from {root}:
  gym env start --config {config} --config YOUR_MODEL.yaml
  gym eval run --no-serve --agent {agent} -i {rows} -o rollouts.jsonl

For Gym's typed flow:
  gym env start --config {typed_config} --config YOUR_MODEL.yaml
  gym eval run --no-serve '+environment_server_routes={routes}' -i {typed_rows} -o rollouts.jsonl

For NeMo RL, set NEMO_GYM_EXTRA_ROOTS={root} for the job, and add to its config:
  env:
    should_use_nemo_gym: true
    nemo_gym:
      config_paths:  # after the model's
        - {config_in_full}
      global_aiohttp_connector_limit_per_host: 0
      global_aiohttp_connector_limit: 0"""


def next_steps(name: str, root: Path, roles: dict[str, str]) -> str:
    legacy, typed = Names(name), Names(name, typed=True)
    split = next(iter(roles.values()), "")
    text = _RUN.format(
        root=printable(shlex.quote(str(root))),
        config=f"{legacy.folder}/{legacy.config}",
        config_in_full=json.dumps(str(root / legacy.folder / legacy.config)),
        agent=legacy.agent,
        rows=f"{legacy.folder}/{data_file(split)}" if split else "ROWS",
        typed_config=f"{typed.folder}/{typed.config}",
        routes=f"{{{name}:{typed.environment}}}",
        typed_rows=f"{typed.folder}/{data_file(split, typed=True)}" if split else "ROWS",
    )
    paths = {role: json.dumps(str(root / legacy.folder / data_file(split))) for role, split in roles.items()}
    data = [f"    {role}:\n      data_path: {path}" for role, path in paths.items()]
    return "\n".join([text, *(["  data:", *data] if data else [])])
