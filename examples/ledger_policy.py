"""A scripted player of the ledger: a pure function of the conversation so far, and imperfect on purpose.

It never tries three invoices together and never reopens a payment, so its rewards differ from task to task.
"""

import json
from collections.abc import Sequence
from itertools import combinations

from examples.policy import Call, Step


def next_action(prompt: str, history: Sequence[Step]) -> Call | str:
    """The next tool call, or the final reply. All that it needs to know is in `view`, so it ignores the prompt."""
    if not history:
        return Call("view", {})
    try:
        books = json.loads(history[0][2])
    except ValueError:
        return "I cannot see the books."
    invoices = books["invoices"]
    payments = books["payments"]
    for _, settled, _ in history[1:]:
        del payments[settled["payment"]]
        for invoice in settled["invoices"]:
            del invoices[invoice]

    for payment, amount in payments.items():
        for group in (*combinations(invoices, 1), *combinations(invoices, 2)):
            if sum(invoices[invoice] for invoice in group) == amount:
                return Call("settle", {"payment": payment, "invoices": list(group)})
    return f"{len(payments)} payments are left open."
