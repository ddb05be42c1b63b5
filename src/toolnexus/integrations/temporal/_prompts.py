"""Converts between a prompt and message content, which is the form in the store."""

import json
from collections.abc import Sequence
from typing import Any

from ... import ConfigError, Document, Image
from ...agents import AgentDef, AgentRuntime, InboxItem, agent

Prompt = str | Image | Document | Sequence[str | Image | Document]
Content = str | list[dict[str, Any]]

_listener = agent("listener", does="only takes a prompt")


async def as_stored(prompt: Prompt, definition: AgentDef) -> Content:
    """Raises `ConfigError` for what is no prompt, or no input of this workflow."""
    if definition.body:
        return definition.to_content(prompt)
    if isinstance(prompt, str):
        return InboxItem(text=prompt).text  # within the limit on length, and with no lone surrogate
    if prompt is None:
        raise ConfigError("a prompt must be a string, or an Image, a Document or a list of those, not None")
    # The runtime decides how parts are joined and labelled. So an agent is shown them, and stopped before it starts.
    async with AgentRuntime(in_process=dict) as rt:
        handle = rt.spawn(rt.root, _listener)
        rt.wake(handle, prompt)
        content: Content = handle.messages[-1]["content"]
        rt.interrupt(handle)
    return content


def as_prompt(content: Content | None) -> Any:
    """An image's name is lost, and a text document comes back as text."""
    if isinstance(content, list) and content[0].get("json"):  # a value, for a workflow that takes any
        return json.loads(content[0]["text"])
    return [_from_part(part) for part in content] if isinstance(content, list) else content or ""


def _from_part(part: dict[str, Any]) -> str | Image | Document:
    match part["type"]:
        case "image_url":
            return Image.from_url(part["image_url"]["url"])
        case "file":
            found = Document.from_url(part["file"]["file_data"])
            return Document(found.data, found.media_type, name=part["file"]["filename"]) if found.media_type else found
    return str(part["text"])
