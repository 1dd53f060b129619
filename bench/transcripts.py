"""Rows and model responses, as Gym's agent would send them and valid for Gym's own request models."""

import functools
import random

from bench.servers.tally import TASKS, TOOL

CALLS = 8
"""Tool calls in a rollout."""


def row(split: str, index: int, task_id: str, tools: list[str]) -> dict:
    listed = [{"type": "function", "name": name, "parameters": {"type": "object"}, "strict": False} for name in tools]
    params = {"input": [{"role": "user", "content": "Begin."}], "tools": listed}
    return {"responses_create_params": params, "split": split, "index": index, "task_id": task_id}


def tally_row(number: int, split: str = "instant") -> dict:
    return row(split, number % TASKS, f"tally-{number % TASKS}", [TOOL])


def response(reply: str = "Done.", calls: int = 0) -> dict:
    output = []
    for number in range(calls):
        output.append({"type": "function_call", "call_id": f"call_{number}", "name": TOOL, "arguments": "{}"})
        output.append({"type": "function_call_output", "call_id": f"call_{number}", "output": str(number + 1)})
    content = [{"type": "output_text", "text": reply, "annotations": []}]
    output.append({"type": "message", "id": "msg", "role": "assistant", "status": "completed", "content": content})
    settings = {"model": "scripted", "parallel_tool_calls": False, "tool_choice": "auto", "tools": []}
    return {"id": "resp", "object": "response", "created_at": 0, **settings, "output": output}


@functools.cache
def training_response() -> dict:
    """Just over 1 MB: each of the model's turns carries its prompt's token ids, and its own with their logprobs."""
    chance, whole = random.Random(0), response(calls=CALLS)
    prompt = chance.choices(range(150_000), k=6000)
    for item in whole["output"][::2]:
        generated = chance.choices(range(150_000), k=1500)
        logprobs = [-chance.expovariate(1) for _ in generated]
        item.update(prompt_token_ids=prompt, generation_token_ids=generated, generation_log_probs=logprobs)
        prompt = prompt + generated
    return whole
