"""Reads a server's list of tools one tool at a time, so that an invalid tool does not affect the others."""

from typing import Any

import attrs
import jsonschema
import mcp

from ..._values._errors import ToolnexusError
from ..._values._text import encodable
from ._config import Server
from ._filter import allowed

# Servers use every draft, and seldom say which. Draft 7 also accepts the schemas of the later ones.
_META_SCHEMAS = [draft(draft.META_SCHEMA) for draft in (jsonschema.Draft7Validator, jsonschema.Draft4Validator)]


@attrs.frozen
class ListedTool:
    name: str
    description: str
    schema: dict[str, Any]
    annotations: dict[str, Any]


class Listing:
    """`tools` has those that a model may be offered. `left_out` says why each broken one is not, by name."""

    def __init__(self, server: Server) -> None:
        self.tools: dict[str, ListedTool] = {}
        self.left_out: dict[str, str] = {}
        self._server = server
        self._entries: list[Any] = []

    def take_page(self, page: dict[str, Any]) -> dict[str, Any]:
        """Keep a page's tools as they came, and return the page that the `mcp` package is to see.

        That package refuses a whole page for one tool that breaks the protocol's schema. It needs only the names and
        the properties, some of which it copies into HTTP headers.
        """
        if not isinstance(entries := page.get("tools") or [], list):
            raise ToolnexusError("its tools are not a list")
        self._entries += entries
        return {**page, "tools": [_outline(entry) for entry in entries if _name(entry)]}

    async def read(self, client: mcp.Client) -> None:
        """Fetch every page, through a client that passes each to `take_page`."""
        accepted: set[str] = set()
        cursor, seen = None, set()
        while client.server_capabilities.tools is not None:
            page = await client.list_tools(cursor=cursor)
            accepted.update(tool.name for tool in page.tools)
            if not (cursor := page.next_cursor):
                break
            if cursor in seen:
                raise ToolnexusError("its list of tools repeats a page for ever")
            seen.add(cursor)
        on = allowed(self._server.filters, self._server.name, set(filter(None, map(_name, self._entries))))
        on -= {_name(entry) for entry in self._entries if _name(entry) and _is_for_the_interface(entry)}
        for number, entry in enumerate(self._entries, 1):
            if not (name := _name(entry)):
                self.left_out[f"#{number}"] = "it has no usable name"
            elif name in on:
                try:
                    if name not in accepted:
                        raise ToolnexusError("its input schema has an invalid x-mcp-header")
                    schema = _schema(entry.get("inputSchema"))
                    tool = ListedTool(name, _description(entry), schema, _object(entry, "annotations"))
                    if self.tools.setdefault(name, tool) != tool:
                        raise ToolnexusError("it is a second tool of that name")
                except ToolnexusError as error:
                    self.left_out[name] = str(error)
                except RecursionError:
                    self.left_out[name] = "its input schema is nested too deeply"


def _name(entry: Any) -> str:
    name = entry.get("name") if isinstance(entry, dict) else None
    return name if isinstance(name, str) and name == encodable(name) else ""


def _object(parent: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := parent.get(key), dict) else {}


def _outline(entry: dict[str, Any]) -> dict[str, Any]:
    properties = _object(_object(entry, "inputSchema"), "properties")
    properties = {name: schema for name, schema in properties.items() if isinstance(schema, dict)}
    return {"name": entry["name"], "inputSchema": {"type": "object", "properties": properties}}


def _is_for_the_interface(entry: dict[str, Any]) -> bool:
    """Whether only the server's own user interface may call the tool, as MCP Apps or OpenAI's Apps SDK marks it."""
    meta = _object(entry, "_meta")
    audience = _object(meta, "ui").get("visibility", meta.get("ui/visibility"))
    if audience is not None and "model" not in (audience if isinstance(audience, list) else [audience]):
        return True
    return meta.get("openai/visibility") == "private"


def _description(entry: dict[str, Any]) -> str:
    texts = (entry.get(key) for key in ("description", "title", "name"))
    return encodable(next(text for text in texts if text and isinstance(text, str)))


def _schema(given: Any) -> dict[str, Any]:
    """The schema with the keys that providers insist on. They refuse a whole request for one that is invalid."""
    if not isinstance(given := given or {}, dict):
        raise ToolnexusError("its input schema is not an object")
    # Go writes an empty list or map as null, and PHP an empty map as [].
    given = {key: value for key, value in given.items() if value is not None and (value or key != "properties")}
    schema = {"type": "object", "properties": {}, **given}
    if "object" not in (schema["type"] if isinstance(schema["type"], list) else [schema["type"]]):
        raise ToolnexusError(f"its arguments must be an object, but its input schema has the type {schema['type']!r}")
    schema["type"] = "object"
    if not any(meta.is_valid(schema) for meta in _META_SCHEMAS):
        error = jsonschema.exceptions.best_match(_META_SCHEMAS[0].iter_errors(schema))
        raise ToolnexusError(f"its input schema is invalid at {error.json_path}: {error.message:.200}")
    return schema
