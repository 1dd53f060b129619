"""What a server's action schema says: whether its actions are MCP's or its own, and the tool that takes its own.

Only the schema can tell the two apart safely. An action class of its own may accept a request for tools, as a move.
"""

from collections.abc import Mapping
from typing import Any

from broker.episodes import Tool

STEP = "step"
"""OpenEnv lets no MCP tool have this name."""
LIST_TOOLS = "list_tools"

_DESCRIPTION = "Takes one action in the environment, and returns the next observation."
_CALL_FIELDS = {"type", "tool_name", "arguments"}
_STOCK_CLASSES = {"Action": set(), "ListToolsAction": {"type"}, "CallToolAction": _CALL_FIELDS}
_DEFINITIONS = "#/$defs/"
_BASE_METADATA = "Additional metadata for the action"
_DATA_KEYWORDS = ("const", "default", "enum", "examples")
_TABLE_KEYWORDS = ("properties", "patternProperties")

Schema = Mapping[str, Any]


class Actions:
    def __init__(self, schema: Schema) -> None:
        whole = _self_contained(schema)
        variants = whole.get("oneOf") or whole.get("anyOf") or [whole]
        self.are_mcp = any(map(_is_mcp, variants))
        self.can_list_tools = any(map(_can_list_tools, variants))
        self.metadata_is_checked = all(map(_checks_metadata, variants))
        """Whether an action is sure to be refused if its `metadata` is a number."""
        self.fields = {name for variant in variants for name in variant.get("properties", ())}

        for variant in variants:
            _drop_base_metadata(variant)
        self.step_tool = Tool(STEP, _DESCRIPTION, whole)


def _is_mcp(variant: Schema) -> bool:
    return _is_stock(variant) or variant.get("properties", {}).keys() >= _CALL_FIELDS


def _is_stock(variant: Schema) -> bool:
    """In the place of such a class, the server reads both of MCP's actions by itself."""
    fields = set(variant.get("properties", ())) - {"metadata"}
    return _STOCK_CLASSES.get(variant.get("title", "")) == fields


def _can_list_tools(variant: Schema) -> bool:
    kind = variant.get("properties", {}).get("type", {})
    return _is_stock(variant) or LIST_TOOLS in kind.get("enum", [kind.get("const", LIST_TOOLS)])


def _checks_metadata(variant: Schema) -> bool:
    metadata = variant.get("properties", {}).get("metadata", {})
    return all(each.get("type") in ("object", "null") for each in metadata.get("anyOf", [metadata]))


def _drop_base_metadata(variant: dict[str, Any]) -> None:
    """Every action inherits it, and a model would try to fill it in. One that a class declares anew stays."""
    properties = variant.get("properties", {})
    if properties.get("metadata", {}).get("description") == _BASE_METADATA:
        del properties["metadata"]


def _self_contained(schema: Schema) -> dict[str, Any]:
    """With each definition in the place of its references, since chat templates show a model only the properties.

    A definition that refers to itself cannot be written out, so it stays under `$defs`.
    """
    definitions = schema.get("$defs", {})
    recursive: list[str] = []

    def inlined(node: Any, within: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [inlined(each, within) for each in node]
        if not isinstance(node, dict):
            return node
        name = node.get("$ref", "").removeprefix(_DEFINITIONS)
        if name in within:
            recursive.append(name)
        elif name in definitions:
            beside = {keyword: value for keyword, value in node.items() if keyword != "$ref"}
            return inlined(definitions[name] | beside, (*within, name))
        written = {}
        for keyword, value in node.items():
            if keyword in _DATA_KEYWORDS:
                written[keyword] = value
            elif keyword in _TABLE_KEYWORDS:
                written[keyword] = {field: inlined(each, within) for field, each in value.items()}
            elif keyword not in ("$defs", "discriminator"):  # the second names definitions, and adds no rule
                written[keyword] = inlined(value, within)
        return written

    whole: dict[str, Any] = inlined(dict(schema), ())
    while recursive:
        name = recursive.pop()
        kept = whole.setdefault("$defs", {})
        if name not in kept:
            kept[name] = inlined(definitions[name], (name,))
    return whole
