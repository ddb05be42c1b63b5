"""`RunAgentInput`, as far as the server reads it, and what its pieces mean to an agent."""

import binascii
from typing import Any, Literal

import msgspec

from .... import ConfigError, Tool, ToolContext, ToolResult, pending
from .._input import CLIENT_TOOL, Part, UnsupportedMedia, medium

MAX_CLIENT_TOOLS = 128


class _Camel(msgspec.Struct, rename="camel"):
    pass


class Source(_Camel):
    type: str
    value: str
    mime_type: str | None = None


class ContentPart(_Camel):
    type: str
    text: str = ""
    source: Source | None = None
    mime_type: str | None = None  # this and the next two are of the older type "binary"
    data: str | None = None
    url: str | None = None

    def part(self) -> Part:
        if self.type == "text":
            return self.text
        source = self.source or Source("url" if self.url else "data", self.url or self.data or "", self.mime_type)
        if self.type not in ("image", "document", "binary") or source.type not in ("data", "url"):
            raise UnsupportedMedia(
                f"a part is {self.type!r:.80} from {source.type!r:.80}: send text, an image or a PDF"
            )
        if source.type == "url":
            usual = {"image": "image/*", "document": "application/pdf"}.get(self.type)
            return medium(source.mime_type or usual, url=source.value)
        try:
            data = binascii.a2b_base64("".join(source.value.split()), strict_mode=True)
        except ValueError as error:
            raise ConfigError(f"the data of a part is not base64: {error}") from None
        return medium(source.mime_type, data=data)


class Message(_Camel):
    role: str
    id: str = ""
    content: Any = None
    tool_call_id: str | None = None
    error: str | None = None

    def parts(self) -> list[Part]:
        if isinstance(self.content, str | None):
            return [self.content or ""]
        try:
            return [each.part() for each in msgspec.convert(self.content, list[ContentPart])]
        except msgspec.ValidationError as error:
            raise ConfigError(f"the content of a message must be a string or a list of parts: {error}") from None


class ClientTool(_Camel):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None

    def tool(self) -> Tool:
        """A call parks the turn, and the front end's next run brings its result."""
        tool = Tool(self.name, self.description, {"type": "object"}, "client", _leave_to_client)
        # The model sees the schema, and the server does not apply it: a `pattern` could keep it busy for ever.
        tool.input_schema = self.parameters or {"type": "object", "properties": {}}
        return tool


async def _leave_to_client(args: dict[str, Any], ctx: ToolContext) -> ToolResult:
    if ctx.answer is None:
        return pending(kind=CLIENT_TOOL, prompt="The front end runs this tool.")
    reply = ctx.answer.data
    if not isinstance(reply, dict):  # somebody else has answered, as through `toolnexus answer`
        return ToolResult("" if reply is None else str(reply))
    return ToolResult(reply.get("output", ""), reply.get("is_error", False), media=reply.get("media"))


class Context(_Camel):
    description: str
    value: str


class ResumeEntry(_Camel):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class RunInput(_Camel):
    thread_id: str
    run_id: str
    messages: list[dict[str, Any]]  # as they came, since a snapshot has to give them back
    protocol_version: str | None = None
    tools: list[ClientTool] | None = None
    context: list[Context] | None = None
    resume: list[ResumeEntry] | None = None

    def message(self, index: int) -> Message:
        try:
            return msgspec.convert(self.messages[index], Message)
        except msgspec.ValidationError as error:
            raise ConfigError(f"a message does not fit: {error}") from None

    def ends_with(self, role: str) -> bool:
        return bool(self.messages) and self.messages[-1].get("role") == role

    def known_calls(self) -> set[str]:
        """The ids of the tool calls that the client has."""
        lists = (calls for message in self.messages if isinstance(calls := message.get("toolCalls"), list))
        return {str(call.get("id")) for calls in lists for call in calls if isinstance(call, dict)}

    def client_tools(self) -> list[Tool]:
        if len(names := [each.name for each in self.tools or ()]) > MAX_CLIENT_TOOLS:
            raise ConfigError(f"a run may bring at most {MAX_CLIENT_TOOLS} tools")
        if twice := [name for name in names if names.count(name) > 1]:
            raise ConfigError(f"the run brings two tools named {twice[0]!r:.80}")
        return [each.tool() for each in self.tools or ()]
