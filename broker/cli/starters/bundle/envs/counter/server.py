"""Each episode has one of these. The model reaches only the tools, and the verifier reads the data."""

from agentenv_protocol import AgentEnvEnvironment, DataPart, environment_card, get_data, tool


@environment_card(name="counter")
class Counter(AgentEnvEnvironment):
    def __init__(self):
        self.count = 1

    @tool()
    def double(self) -> str:
        """Double the count."""
        self.count *= 2
        return str(self.count)

    @tool()
    def decrease(self) -> str:
        """Take 1 from the count."""
        self.count -= 1
        return str(self.count)

    @get_data
    def data(self):
        return [DataPart(data={"count": self.count})]


if __name__ == "__main__":
    Counter().serve()
