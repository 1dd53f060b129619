"""Writes the ledger's tasks and evals beside this file: `python generate.py`.

Each payment is the sum of invoices that no other payment needs, so a reward of 1 can always be had.
"""

import json
import random
from pathlib import Path

TASKS = 32
EVAL_TASKS = 8
PAYMENTS = 5
UNPAID_INVOICES = 2

SYSTEM_PROMPT = (
    "You keep a firm's books. Each payment settles one to three invoices, whose amounts add up to it exactly. "
    "An invoice is paid at most once, and some are not paid yet. You earn the amount of each payment that you settle."
)


def books(seed):
    rng = random.Random(seed)
    paid = [[rng.randint(20, 400) for _ in range(rng.randint(1, 3))] for _ in range(PAYMENTS)]
    amounts = [amount for group in paid for amount in group]
    amounts += [rng.randint(20, 400) for _ in range(UNPAID_INVOICES)]
    rng.shuffle(amounts)
    return {
        "invoices": {f"inv-{number}": amount for number, amount in enumerate(amounts, 1)},
        "payments": {f"pay-{number}": sum(group) for number, group in enumerate(paid, 1)},
    }


def steps(name, loaded):
    load = {"service": "ledger", "uri": "urn:ledger:load/v1", "args": loaded}
    prompt = (
        f"{PAYMENTS} payments worth {sum(loaded['payments'].values())} in all came in this month. "
        "Look at the books with `view`, and settle as many as you can."
    )
    return [
        {"id": "deploy", "type": "deploy_env", "env_id": "ledger"},
        {"id": "load", "type": "apply_server_config", "env_id": "ledger", "directives": [load]},
        {"id": "agent", "type": "deploy_agent", "a2a_agent_id": "bookkeeper", "env_ids": ["ledger"]},
        {
            "id": "play",
            "type": "prompt_agent",
            "prompt_id": name,
            "system_prompt": SYSTEM_PROMPT,
            "prompt": prompt,
            "max_turns": 12,
        },
        {
            "id": "settled",
            "type": "env_outcome_verifier",
            "env_id": "ledger",
            "file_artifact_id": "settled",
            "verifier_id": "settled",
            "score_aggregator": "weighted_average",
        },
    ]


def files():
    """The text of each generated file, by its path in the bundle."""
    names = [f"month-{seed:02}" for seed in range(TASKS)]
    written = {
        "evals/train.toml": f"tasks = {json.dumps(names[:-EVAL_TASKS])}\n",
        "evals/eval.toml": f"tasks = {json.dumps(names[-EVAL_TASKS:])}\n",
    }
    for seed, name in enumerate(names):
        lines = [f"  {json.dumps(step)}" for step in steps(name, books(seed))]
        written[f"tasks/{name}.json"] = "[\n" + ",\n".join(lines) + "\n]\n"
    return written


if __name__ == "__main__":
    for path, text in files().items():
        (Path(__file__).parent / path).write_text(text)
