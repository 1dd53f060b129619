"""Writes the workshop's tasks: `python -m examples.generate`.

Each task is cut from a full schedule of its second turn, so a reward of 1 can always be had.
"""

import json
import random
from dataclasses import dataclass
from pathlib import Path

WORKSHOP = Path(__file__).parent / "workshop"
TASKS = 32
EVAL_TASKS = 8
MACHINES = ("lathe", "mill")
JOBS = ("axle", "bracket", "crank", "dowel", "flange", "gear", "hinge")
RUSH = "rush"

SYSTEM_PROMPT = (
    "You schedule a workshop. A machine runs one job at a time. A job runs without a break for its hours, on one of "
    "its machines, starting no sooner than `ready` and ending no later than `due`. You earn the value of each job "
    "that is booked when the episode ends."
)


@dataclass(frozen=True)
class Problem:
    jobs: dict
    rush: dict
    outage: dict
    solution: dict
    """The machine and start of every job, the rush job included."""


def problem(seed: int) -> Problem:
    rng = random.Random(seed)
    pieces = [*JOBS, RUSH, "outage"]
    rng.shuffle(pieces)
    clock = dict.fromkeys(MACHINES, 0)
    jobs, solution = {}, {}
    for name in pieces:
        machine = min(clock, key=clock.get)
        start, hours = clock[machine], rng.randint(2, 5)
        clock[machine] = end = start + hours
        if name == "outage":
            outage = {"machine": machine, "start": start, "end": end}
            continue
        solution[name] = (machine, start)
        jobs[name] = {
            "hours": hours,
            "ready": max(0, start - rng.randint(0, 5)),
            "due": end + rng.randint(0, 3),
            "value": rng.randint(20, 30) if name == RUSH else rng.randint(3, 19),
            "machines": list(MACHINES) if rng.random() < 0.6 else [machine],
        }
    return Problem({name: jobs[name] for name in JOBS}, jobs[RUSH], outage, solution)


def steps(task: Problem) -> list[dict]:
    def change(step, **args):
        directive = {"service": "workshop", "uri": "urn:workshop:change/v1", "args": args}
        return {"id": step, "type": "apply_server_config", "env_id": "workshop", "directives": [directive]}

    def prompt(step, text):
        return {"id": step, "type": "prompt_agent", "prompt_id": step, "prompt": text}

    def verifier(step, aggregator):
        return {
            "id": step,
            "type": "env_outcome_verifier",
            "env_id": "workshop",
            "file_artifact_id": step,
            "verifier_id": step,
            "score_aggregator": aggregator,
        }

    worth = sum(job["value"] for job in task.jobs.values())
    return [
        {"id": "env", "type": "deploy_env", "env_id": "workshop"},
        change("orders", jobs=task.jobs),
        {"id": "agent", "type": "deploy_agent", "env_ids": ["workshop"], "system_prompt": SYSTEM_PROMPT},
        prompt(
            "plan",
            f"{len(task.jobs)} jobs worth {worth} in all are waiting for the lathe and the mill. Look at them with "
            "`view`, book as much value as you can, then call `end_turn` to hear the day's news.",
        ),
        change("news", jobs={RUSH: task.rush}, outages=[task.outage]),
        prompt(
            "repair",
            "The {machine} will be down from {start} to {end}, and its bookings in those hours are dropped. ".format(
                **task.outage
            )
            + f"A rush job worth {task.rush['value']} has come in. Repair the schedule, then reply with "
            "`Booked value: N`, where N is the value of all the booked jobs.",
        ),
        verifier("value", "weighted_average"),
        verifier("report", "all_pass"),
    ]


def files() -> dict[str, str]:
    """The text of each generated file, by its path in the bundle."""
    names = [f"day-{seed:02}" for seed in range(TASKS)]
    written = {
        f"tasks/{name}.json": "[\n" + ",\n".join(f"  {json.dumps(step)}" for step in steps(problem(seed))) + "\n]\n"
        for seed, name in enumerate(names)
    }
    return written | {"evals/eval.toml": f"tasks = {json.dumps(names[-EVAL_TASKS:])}\n"}


if __name__ == "__main__":
    for path, text in files().items():
        (WORKSHOP / path).write_text(text)
