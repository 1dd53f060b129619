"""The ledger's rules. The model reaches only the tools: the task loads the books, and the verifier reads them."""

import json
from typing import Annotated

from agentenv_protocol import AgentEnvEnvironment, DataPart, environment_card, extension, get_data, tool
from pydantic import Field

Payment = Annotated[str, Field(description="The payment's id.")]
Invoices = Annotated[list[str], Field(description="The ids of the invoices that it pays.")]


@environment_card(name="ledger")
class Ledger(AgentEnvEnvironment):
    def __init__(self):
        self.invoices = {}
        self.payments = {}
        self.settled = {}

    @extension("urn:ledger:load/v1")
    def load(self, invoices: dict, payments: dict) -> None:
        self.invoices = invoices
        self.payments = payments
        self.settled = {}

    @get_data
    def data(self):
        return [DataPart(data=self.books())]

    @tool()
    def view(self) -> str:
        """Show the amounts of the invoices and the payments, and the invoices that each payment settles, as JSON."""
        return json.dumps(self.books())

    @tool()
    def settle(self, payment: Payment, invoices: Invoices) -> str:
        """Record that a payment settles these open invoices. Their amounts must add up to the payment's exactly."""
        if payment not in self.payments:
            raise ValueError(f"There is no payment {payment!r}.")
        if payment in self.settled:
            raise ValueError(f"{payment} is settled already. Reopen it first.")
        closed = {invoice for paid in self.settled.values() for invoice in paid}
        for invoice in invoices:
            if invoice not in self.invoices or invoice in closed:
                raise ValueError(f"{invoice!r} is not an open invoice.")
            closed.add(invoice)
        total = sum(self.invoices[invoice] for invoice in invoices)
        if total != self.payments[payment]:
            raise ValueError(f"Those invoices come to {total}, and {payment} is {self.payments[payment]}.")
        self.settled[payment] = invoices
        return f"{payment} settles {', '.join(invoices)}."

    @tool()
    def reopen(self, payment: Payment) -> str:
        """Undo a payment's settlement, which opens its invoices again."""
        if payment not in self.settled:
            raise ValueError(f"{payment!r} is not settled.")
        del self.settled[payment]
        return f"{payment} is open again."

    def books(self):
        return {"invoices": self.invoices, "payments": self.payments, "settled": self.settled}


if __name__ == "__main__":
    Ledger().serve()
