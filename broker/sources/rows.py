"""A whole row, as a source with no tasks of its own reads it: a legacy row, or Gym's typed seed request."""

from dataclasses import dataclass
from typing import Any, Self

from broker import exact_json
from broker.episodes import EpisodeFailed, Kind, Tool, tools_in


@dataclass(frozen=True, slots=True)
class Row:
    raw: bytes
    fields: dict[str, Any]

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            fields = exact_json.loads(raw or b"{}")
        except ValueError as error:
            raise EpisodeFailed(Kind.BAD_ROW, f"the row is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise EpisodeFailed(Kind.BAD_ROW, "the row must be a JSON object.")
        return cls(raw or b"{}", fields)

    @property
    def typed(self) -> bool:
        has_ids = self.fields.get("resources_session_id") is not None and "episode_id" in self.fields
        return has_ids and isinstance(self.fields.get("task_data"), dict)

    @property
    def data(self) -> dict[str, Any]:
        """The task's own fields, in either flow."""
        return self.fields["task_data"] if self.typed else self.fields

    @property
    def tools(self) -> list[Tool]:
        """The function tools that the row shows the model."""
        params = self.data.get("responses_create_params")
        return tools_in(params) if isinstance(params, dict) else []
