"""The result of an MCP call, as the text and media that a model is shown."""

import json
from typing import Any

import pydantic
from mcp import types
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from ..._values._errors import ConfigError
from ..._values._json import to_json
from ..._values._media import Document, Image
from ..._values._media_bytes import IMAGE_TYPES, PDF
from ..._values._results import ToolResult
from .._tool import split_media

_BLOCK: pydantic.TypeAdapter[types.ContentBlock] = pydantic.TypeAdapter(types.ContentBlock)
_MIN_BINARY_CHARS = 64  # shorter data could match other text


def repair_result(result: dict[str, Any], version: str | None) -> dict[str, Any]:
    """Make a result fit the protocol's schema. The call has run, so one odd part must not cost the whole result."""
    content = result.get("content") or []
    blocks = [_repair_block(block) for block in (content if isinstance(content, list) else [content])]
    result = {**result, "content": blocks}
    if version not in MODERN_PROTOCOL_VERSIONS and not isinstance(result.get("structuredContent"), dict | None):
        blocks.append({"type": "text", "text": to_json(result.pop("structuredContent"))})
    return result


def _repair_block(block: Any) -> Any:
    if isinstance(block, dict):
        block = {key: value for key, value in block.items() if key not in ("annotations", "_meta")}
        try:
            return _BLOCK.validate_python(block, by_name=False).model_dump(by_alias=True, exclude_none=True)
        except pydantic.ValidationError:
            if isinstance(block.get("data"), str):
                return {"type": "text", "text": f"[{block.get('type')} data cannot be shown]"}
    return {"type": "text", "text": block if isinstance(block, str) else to_json(block)}


def as_result(result: types.CallToolResult) -> ToolResult:
    """The content, and then the structured content as JSON unless the content's text already holds it."""
    items: list[str | Image | Document] = []
    is_error = result.is_error
    for block in result.content:
        try:
            items.append(_as_medium(block) or _as_text(block))
        except ConfigError as error:
            items.append(f"[the call ran, but its {block.type} cannot be shown: {error}]")
            is_error = True
    structured = result.structured_content
    if structured is not None and not _repeats(structured, [item for item in items if isinstance(item, str)]):
        text = to_json(structured)
        for data in map(_binary_data, result.content):
            if len(data) >= _MIN_BINARY_CHARS:
                text = text.replace(data, "[binary data]")
        items = [*filter(None, items), text]
    text, media = split_media(items)
    return ToolResult(text, is_error, None if structured is None else {"structured": structured}, media=media)


def _as_medium(block: types.ContentBlock) -> Image | Document | None:
    """`None` for a block that does not claim to be of a type that models take."""
    if not (data := _binary_data(block)):
        return None
    holder = block.resource if isinstance(block, types.EmbeddedResource) else block
    claimed = str(getattr(holder, "mime_type", "")).partition(";")[0].strip().lower()
    if claimed not in (*IMAGE_TYPES, "image/jpg", PDF):
        return None
    url = f"data:{claimed};base64,{''.join(data.split())}"  # some servers wrap base64 in lines
    return Document.from_url(url) if claimed == PDF else Image.from_url(url)


def _repeats(structured: Any, parts: list[str]) -> bool:
    if not any(parts):
        return False
    values = [_parsed(part) for part in parts]
    if structured in values:
        return True
    # SDKs wrap a value that is not an object, and send it, or each item of a list, as a text too.
    if isinstance(structured, dict) and list(structured) in (["result"], ["content"]):
        [inner] = structured.values()
        return inner in (*values, *parts, values, parts)
    return False


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _binary_data(block: types.ContentBlock) -> str:
    match block:
        case types.ImageContent() | types.AudioContent():
            return block.data
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return resource.blob
        case _:
            return ""


def _as_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return resource.text
        case types.EmbeddedResource():
            return f"[the binary resource {block.resource.uri} cannot be shown]"
        case types.ResourceLink():
            return f"[resource {block.name}: {block.uri}]"
        case _:
            return f"[{block.type} of type {block.mime_type} cannot be shown]"
