"""A rollout whose verify carries its whole transcript, as Gym's agent sends it."""

import json

from tests.stack import Rollout, response


class Model(Rollout):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.items = []

    async def call(self, tool, arguments=None, **options):
        output = await super().call(tool, arguments, **options)
        self.items.append({"type": "function_call", "name": tool, "arguments": json.dumps(arguments or {})})
        self.items.append({"type": "function_call_output", "output": output})
        return output

    async def verify(self, **options):
        return await super().verify({"output": self.items + response()["output"]}, **options)
