"""An observation, and what the model reads of it, which is never its reward."""

import re
from dataclasses import dataclass
from typing import Any

from broker.episodes import EpisodeFailed, Kind, Output
from broker.parsing import exact_json
from broker.sources.content import blocks_of, output_from_blocks

_BOOKKEEPING = ("metadata", "info")
_MCP_RESULT_FIELDS = {
    "content",
    "structuredContent",
    "structured_content",
    "isError",
    "is_error",
    "_meta",
    "meta",
    "data",
}
_NAMES_A_REWARD = re.compile(r"(^|_)rewards?(_|$)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Observation:
    fields: dict[str, Any]
    reward: float | None = None
    done: bool = False

    @property
    def metadata(self) -> dict[str, Any]:
        return self.fields.get("metadata") or {}

    def as_text(self) -> str:
        """Its fields as JSON. Gym shows the model only text, so that says when the episode has ended."""
        shown = {name: value for name, value in self.fields.items() if not _is_reward(name, value)}
        for name in _BOOKKEEPING:
            if name in shown:
                shown[name] = _without_rewards(shown[name])
        if not shown.get("metadata"):
            shown.pop("metadata", None)
        if self.done:
            shown["done"] = True
        return exact_json.dumps(shown).decode()

    def output(self) -> Output:
        """A tool call's answer. A tool that ran and failed is the policy's doing; one never reached is not."""
        tool = self.fields.get("tool_name")
        error = self.fields.get("error")
        match error:
            case {"error_type": "transport_error", "message": said}:
                raise EpisodeFailed(Kind.ENVIRONMENT_ERROR, f'the tool "{tool}" failed: {said}')
            case {"error_type": "timeout", "message": said}:
                raise EpisodeFailed(
                    Kind.CALL_TIMEOUT,
                    f'the tool "{tool}" met a limit of the OpenEnv server, which --call-timeout does not raise: {said}',
                )
            case {"message": str(said)}:
                return Output(said, is_error=True)
        if error or "result" not in self.fields:  # the environment answers with an observation of its own
            return Output(self.as_text(), is_error=bool(error))
        match self.fields["result"]:
            case dict(result) if _is_mcp_result(result):
                blocks = [
                    {key: value for key, value in each.items() if value is not None} for each in blocks_of(result)
                ]
                return output_from_blocks(blocks, is_error=bool(result.get("is_error") or result.get("isError")))
            case str(text):
                return Output(text)
            case other:
                return Output("" if other is None else exact_json.dumps(other).decode())


def _is_mcp_result(result: dict[str, Any]) -> bool:
    """As against a tool's own data, which may have a list called `content` too."""
    blocks = result.get("content")
    are_blocks = isinstance(blocks, list) and all(isinstance(block, dict) and "type" in block for block in blocks)
    return are_blocks and result.keys() <= _MCP_RESULT_FIELDS


def _is_reward(name: str, value: object) -> bool:
    """Such as `last_reward`. Text, such as `reward_rules`, is for the model to read."""
    return name == "reward" or (bool(_NAMES_A_REWARD.search(name)) and not isinstance(value, str))


def _without_rewards(value: object) -> object:
    if isinstance(value, dict):
        return {name: _without_rewards(each) for name, each in value.items() if not _is_reward(name, each)}
    if isinstance(value, list):
        return [_without_rewards(each) for each in value]
    return value
