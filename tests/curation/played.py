"""Rollouts as Gym writes them."""

import json

from tests.stack import exchange, response

TOOL = {"type": "function", "name": "add", "description": "Adds.", "parameters": {"type": "object"}, "strict": False}


def rollout(task, reward, *items, reply="Done.", server="s", **fields):
    """A reward of None is a mask."""
    return {
        "agent_ref": {"type": "responses_api_agents", "name": f"{server}_simple_agent"},
        "responses_create_params": {"input": [{"role": "user", "content": f"Do {task}."}], "tools": [TOOL]},
        "split": "train",
        "index": 0,
        "task_id": task,
        "task_digest": f"of-{task}",
        "broker_version": "v1",
        "response": {"output": [*items, *response(reply)["output"]]},
        "reward": reward or 0,
        "mask_sample": reward is None,
    } | fields


def call(arguments, output="ok", call_id="c"):
    return exchange("add", arguments, output, call_id)


def write(path, rollouts):
    path.write_text("".join(json.dumps(each) + "\n" for each in rollouts))
    return path
