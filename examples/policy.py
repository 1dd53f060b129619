"""A scripted player of the workshop: a pure function of the conversation so far, and imperfect on purpose.

It books the most valuable job at its earliest free hour and never moves one, so its rewards differ from task to task.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple


class Call(NamedTuple):
    tool: str
    arguments: dict


class Step(NamedTuple):
    """An earlier call, and its output as text."""

    tool: str
    arguments: dict
    output: str


def next_action(prompt: str, history: Sequence[Step]) -> Call | str:
    """The next tool call, or the final reply. All that it needs to know is in `view`, so it ignores the prompt."""
    tools = [tool for tool, _, _ in history]
    if not tools or tools[-1] == "end_turn":
        return Call("view", {})
    viewed = max(index for index, tool in enumerate(tools) if tool == "view")
    try:
        state = json.loads(history[viewed][2])
    except ValueError:
        return "I cannot see the workshop."
    jobs, bookings = state["jobs"], state["bookings"]
    for _, booked, _ in history[viewed + 1 :]:
        bookings[booked["job"]] = {**booked, "end": booked["start"] + jobs[booked["job"]]["hours"]}

    busy = [*bookings.values(), *state["outages"]]
    for name in sorted(jobs.keys() - bookings.keys(), key=lambda name: (-jobs[name]["value"], name)):
        job = jobs[name]
        for start in range(job["ready"], job["due"] - job["hours"] + 1):
            taken = {span["machine"] for span in busy if span["start"] < start + job["hours"] and start < span["end"]}
            if free := [machine for machine in job["machines"] if machine not in taken]:
                return Call("book", {"job": name, "machine": free[0], "start": start})

    reply = f"Booked value: {sum(jobs[name]['value'] for name in bookings)}"
    return reply if "end_turn" in tools else Call("end_turn", {"response": reply})
