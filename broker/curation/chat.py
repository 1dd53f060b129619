"""A rollout as a chat with tools, in the shape that Hugging Face's chat templates take."""

from typing import Any

from broker.parsing import exact_json
from broker.rows.messages import objects_in, text_in
from broker.rows.row import PARAMS, Fields, Row
from broker.rows.writing import chat_tools


class Unfit(Exception):
    """A model should not be taught it. The words follow a count of such rollouts."""


def chat_of(rollout: Fields) -> Fields:
    """Calls are numbered anew, so that two rollouts which say the same are equal."""
    match rollout:
        case {"response": {"incomplete_details": {"reason": _}}}:
            raise Unfit("cut off")
        case {"response": {"output": list(output)}} if isinstance(rollout.get(PARAMS), dict):
            row = Row(rollout)
        case _:
            raise Unfit("without a transcript")
    chat = _Chat()
    for item in row.prompt:
        chat.add(item)
    prompt_length = len(chat.messages)
    for item in objects_in(output):
        chat.add(item)
    said = (each for each in chat.messages[prompt_length:] if each["role"] == "assistant")
    if not any(each["content"].strip() or "tool_calls" in each for each in said):
        raise Unfit("in which the model says nothing")
    return {"messages": chat.messages, "tools": chat_tools(row.tools)}


class _Chat:
    def __init__(self) -> None:
        self.messages: list[Fields] = []
        self._calls = 0
        self._by_id: dict[str, Fields] = {}
        """What a call's output says of it."""

    def add(self, item: Fields) -> None:
        """One of the Responses API's."""
        match item.get("type") or "message", item.get("role") or "assistant":
            case "message", "assistant":
                self._turn()["content"] += _text(item.get("content"))
            case "message", str(role):
                role = "system" if role == "developer" else role
                self.messages.append({"role": role, "content": _text(item.get("content"))})
            case "reasoning", _:
                if thought := text_in(item.get("content")) or text_in(item.get("summary")):
                    self._turn()["reasoning_content"] = self._turn().get("reasoning_content", "") + thought
            case "function_call", _:
                self._add_call(item)
            case "function_call_output", _ if str(item.get("call_id")) in self._by_id:
                call = self._by_id[str(item.get("call_id"))]
                self.messages.append({"role": "tool", **call, "content": _text(item.get("output"))})
            case _:
                raise Unfit("with more than text and calls")

    def _turn(self) -> Fields:
        """The model's thoughts, words and calls are one message, until somebody answers."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]

    def _add_call(self, item: Fields) -> None:
        self._calls += 1
        call_id = f"call{self._calls:05}"  # some templates demand nine letters and digits
        function = {"name": str(item.get("name")), "arguments": _arguments(item.get("arguments"))}
        self._by_id[str(item.get("call_id"))] = {"tool_call_id": call_id, "name": function["name"]}
        self._turn().setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})


def _text(content: object) -> str:
    if any("text" not in part for part in objects_in(content)):
        raise Unfit("with more than text and calls")
    return text_in(content)


def _arguments(written: object) -> Any:
    try:
        arguments = exact_json.loads(written.encode()) if isinstance(written, str) else written
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise Unfit("with a malformed call")
    return arguments
