"""MCP content blocks as an `Output`. The model reads text, so a block of any other type is described, never dropped."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from broker.episodes import Output
from broker.parsing import exact_json


def blocks_of(result: Mapping[str, Any]) -> Any:
    """A tool result's blocks. If none is text, its structured content is added as one. Malformed ones are left so."""
    blocks = result.get("content", [])
    structured = result.get("structuredContent", result.get("structured_content"))  # MCP's name, and OpenEnv's
    if structured is None or not isinstance(blocks, list) or any(map(_is_text, blocks)):
        return blocks
    return [*blocks, {"type": "text", "text": exact_json.dumps(structured).decode()}]


def output_from_blocks(blocks: Sequence[Mapping[str, Any]], *, is_error: bool = False) -> Output:
    """A line for each block. When some are not text, all of them are kept in `Output.blocks` too."""
    text = "\n".join(block["text"] if _is_text(block) else _describe(block) for block in blocks)
    # Unlike orjson, json can write a lone surrogate or a huge integer, and an environment may send either.
    kept = b"" if all(map(_is_text, blocks)) else json.dumps([dict(block) for block in blocks]).encode()
    return Output(text, is_error=is_error, blocks=kept)


def _is_text(block: object) -> bool:
    return isinstance(block, Mapping) and block.get("type") == "text" and isinstance(block.get("text"), str)


def _describe(block: Mapping[str, Any]) -> str:
    resource = block.get("resource")
    body = resource if isinstance(resource, Mapping) else block
    facts = [str(body[key]) for key in ("uri", "mimeType") if body.get(key)]
    encoded = body.get("data", body.get("blob"))
    text = body.get("text")
    if isinstance(encoded, str):
        facts.append(f"{len(encoded.rstrip('=')) * 3 // 4} bytes")
    elif isinstance(text, str):
        facts.append(f"{len(text.encode(errors='replace'))} bytes")
    kind = block.get("type") or "content"
    label = f"[{kind}: {', '.join(facts)}]" if facts else f"[{kind}]"
    return f"{label}\n{text}" if isinstance(text, str) else label
