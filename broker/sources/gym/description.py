"""What a Gym server says of its routes and their bodies, at /openapi.json."""

from typing import Any

Schema = dict[str, Any]

_MAX_NESTING = 8  # a schema may refer to itself


class Description:
    """An OpenAPI document. A part that is missing or malformed reads as empty."""

    def __init__(self, openapi: Schema) -> None:
        self._openapi = openapi
        self.routes = [path for path in at(openapi, "paths") if at(openapi, "paths", path, "post")]

    def requests(self, route: str) -> list[Schema]:
        """Each form that the route's body may take."""
        return self._bodies(at(self._openapi, "paths", route, "post", "requestBody"))

    def seed_replies(self) -> list[Schema]:
        """Each form of the reply to a row. A typed seed's reply counts only if the server has no other."""
        replies = self._bodies(at(self._openapi, "paths", "/seed_session", "post", "responses", "200"))
        legacy = [reply for reply in replies if "resources_session_id" not in at(reply, "properties")]
        return legacy or replies

    def forms(self, schema: Schema, depth: int = 0) -> list[Schema]:
        """The alternatives that a schema allows, with references followed."""
        if depth > _MAX_NESTING:
            return [{}]
        if isinstance(reference := schema.get("$ref"), str):
            return self.forms(at(self._openapi, *reference.split("/")[1:]), depth + 1)
        alternatives = [each for each in _listed(schema, "anyOf") + _listed(schema, "oneOf") if isinstance(each, dict)]
        return [form for each in alternatives for form in self.forms(each, depth + 1)] or [schema]

    def always_given(self, forms: list[Schema]) -> set[str]:
        """The fields that every form requires, and none allows to be null."""
        return set.intersection(*map(self._given, forms))

    def _given(self, form: Schema) -> set[str]:
        required = [name for name in _listed(form, "required") if isinstance(name, str)]
        return {name for name in required if not self._is_nullable(at(form, "properties", name))}

    def _is_nullable(self, schema: Schema) -> bool:
        return any(form.get("type") == "null" for form in self.forms(schema))

    def _bodies(self, message: Schema) -> list[Schema]:
        return self.forms(at(message, "content", "application/json", "schema"))


def fields_of(forms: list[Schema]) -> set[str]:
    return {name for form in forms for name in at(form, "properties")}


def at(schema: Schema, *keys: str) -> Schema:
    for key in keys:
        inner = schema.get(key)
        schema = inner if isinstance(inner, dict) else {}
    return schema


def _listed(schema: Schema, key: str) -> list[Any]:
    found = schema.get(key)
    return found if isinstance(found, list) else []
