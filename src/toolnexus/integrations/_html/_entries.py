"""A transcript as a reader sees it: one entry for each thing said, and one for each tool call with its result."""

import html
import itertools
import json
import re
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import attrs

from ... import ToolResult
from ...agents import InboxItem
from ...stores import StoredCall, StoredHandle
from .._agent_tree import is_script
from .._failures import call_status
from ._markup import Html

Kind = Literal["system", "user", "document", "mail", "reasoning", "assistant", "call", "script"]

_DOCUMENT = re.compile(r"(?:\A|\n\n)\[document ([^\n]{1,255}), ([0-9]{1,9}) characters\]\n")
_INBOX = re.compile(r"(?:\A|\n\n)<inbox>\n(?=<item )")
_END_OF_INBOX = "</item>\n</inbox>"
_ITEM = re.compile(r'<item from="([^"]*)" channel="([^"]*)"([^>]*)>(.*)</item>', re.DOTALL)


@attrs.define
class Entry:
    """For a call, `pieces` are its output, and `status` is "running", "waiting" or how it has ended."""

    kind: Kind
    pieces: list[str] = attrs.Factory(list)
    media: list[Mapping[str, Any]] = attrs.Factory(list)
    name: str = ""  # of the tool, the document or the inbox item's sender
    author: str = ""  # a person who has appended it, or an agent that has taken the conversation over
    args: Any = None
    status: str = ""
    id: str = ""  # the call's, in the transcript
    call_id: str = ""  # and as a request names it
    is_edited: bool = False
    is_deferred: bool = False
    is_steering: bool = False  # the user's text, which joined a running turn
    html: dict[bool, Html] = attrs.Factory(dict)  # as rendered, without and with errors' texts. A change clears it

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def is_message(self) -> bool:
        """Whether the user began a turn with it."""
        return self.kind == "user" and not self.is_steering

    @property
    def mark(self) -> str:
        """By which a page names it."""
        return f"{zlib.crc32(self.text.encode(errors='replace')):08x}"

    def add(self, delta: str) -> None:
        self.pieces.append(delta)
        self.html.clear()

    def show(self, status: str) -> None:
        if status != self.status:
            self.status = status
            self.html.clear()

    def edit(self, args: dict[str, Any] | None) -> None:
        """Take the arguments that an approver has put in place of the model's."""
        if args is not None and args != self.args:
            self.args, self.is_edited = args, True
            self.html.clear()

    def finish(self, result: ToolResult) -> None:
        self.status, self.pieces, self.media = call_status(result), [result.output], list(result.media or ())
        self.html.clear()


def stored_call(entry: Entry, call: StoredCall) -> bool:
    """Give a call's entry what the transcript does not say. Return whether the call is still open."""
    entry.call_id = call.call_id
    for answer in call.answers:
        entry.edit(answer.args if answer.ok else None)
    if call.result:
        entry.finish(call.result)
    else:  # a result in the transcript only says that the call is deferred
        entry.is_deferred, entry.status, entry.pieces = bool(entry.pieces), "waiting", []
    return call.result is None


def attached_text(name: str, text: str) -> str:
    """A text file as part of a message. Its length tells it from a heading that somebody has typed."""
    return f"[document {name}, {len(text)} characters]\n{text}"


def split_content(content: Any) -> tuple[str, list[Mapping[str, Any]]]:
    """A message's text, and its images and documents."""
    if not isinstance(content, list):
        return str(content or ""), []
    parts = [part if isinstance(part, dict) else {"text": part} for part in content]
    text = "\n\n".join(str(part["text"]) for part in parts if "text" in part)
    return text, [part for part in parts if "text" not in part]


def name_and_address(part: Mapping[str, Any]) -> tuple[str, str]:
    """Of an image or a document in a message. The address may be a data URL."""
    holder = part.get("image_url") or part.get("file") or {}
    holder = holder if isinstance(holder, dict) else {"url": holder}
    name = holder.get("filename") or ("image" if "image" in str(part.get("type")) else "document")
    return str(name), str(holder.get("url") or holder.get("file_data") or "")


def read_handle(handle: StoredHandle) -> list[Entry]:
    """A workflow's steps stand between its messages, as their events would have put them. A child has its own row."""
    messages, entries, read = handle.history or handle.messages, [], 0
    if is_script(handle):
        entries, read = [Entry("script", [handle.prompt or ""])], 1
    for step in handle.steps:
        if step.kind not in ("run", "now"):
            entries += read_messages(messages[read : step.after])
            entries.append(Entry("call", name=step.name, args=step.args, status="waiting", id=step.id))
            read = step.after
    return [*entries, *read_messages(messages[read:]), *inbox_entries(handle.inbox)]


def read_messages(messages: Iterable[Mapping[str, Any]]) -> list[Entry]:
    entries: list[Entry] = []
    open_calls: dict[str, Entry] = {}
    for message in messages:
        text, media = split_content(message.get("content"))
        match message.get("role"):
            case "tool":
                if (call := open_calls.pop(message.get("tool_call_id", ""), None)) is None:
                    entries.append(call := Entry("call", name="result"))
                call.finish(ToolResult(text, bool(message.get("is_error")), media=media))
            case "user":
                entries += _user_and_mail(text, media)
            case "assistant":
                if thinking := "\n\n".join(_thinking(message.get("native"))):
                    entries.append(Entry("reasoning", [thinking]))
                if text:
                    entries.append(Entry("assistant", [text]))
                for asked in message.get("tool_calls") or ():
                    name, args = asked["function"]["name"], _arguments(asked["function"]["arguments"])
                    entries.append(call := Entry("call", name=name, args=args, status="waiting", id=asked["id"]))
                    open_calls[call.id] = call
            case _:
                entries.append(Entry("system", [text]))
    return entries


def name_authors(entries: Iterable[Entry], dialogue: Iterable[Mapping[str, Any]], usual: str) -> None:
    """Take from a conversation's dialogue who has said what. The `usual` agent goes without a name."""
    authors: defaultdict[tuple[str, str], deque[str | None]] = defaultdict(deque)
    for line in dialogue:
        authors[line["role"], split_content(line["content"])[0]].append(line["author"])
    for entry in entries:
        if (same := authors.get((entry.kind, entry.text))) and (author := same.popleft()) and author != usual:
            entry.author = author


def _arguments(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def user_entries(text: str, media: list[Mapping[str, Any]]) -> Iterator[Entry]:
    """An attached text file is part of the message's text, under a heading. It gets an entry of its own."""
    said, documents, at = [], [], 0
    while heading := _DOCUMENT.search(text, at):
        end = heading.end() + int(heading[2])
        if end == len(text) or text.startswith("\n\n", end):
            said.append(text[at : heading.start()])
            documents.append(Entry("document", [text[heading.end() : end]], name=heading[1]))
        else:
            said.append(text[at : (end := heading.end())])
        at = end
    if (typed := "".join([*said, text[at:]])) or media or not documents:
        yield Entry("user", [typed], media)
    yield from documents


def _user_and_mail(text: str, media: list[Mapping[str, Any]]) -> Iterator[Entry]:
    """Split a user message into the user's text and the inbox items before or after it, which include steering text."""
    found, end = _INBOX.search(text), text.rfind(_END_OF_INBOX)
    if found is None or end < found.end():
        return user_entries(text, media)
    before, after = text[: found.start()], text[end + len(_END_OF_INBOX) :]
    items = re.split(r"(?<=</item>)\n(?=<item )", text[found.end() : end] + "</item>")
    matches = [match for item in items if (match := _ITEM.fullmatch(item))]
    if len(matches) != len(items) or (after and (before or not after.startswith("\n\n"))):
        return user_entries(text, media)
    mail = list(inbox_entries(_item(*match.groups()) for match in matches))
    if before:
        return itertools.chain(user_entries(before, media), mail)
    return itertools.chain(mail, user_entries(after[2:], media) if after or (media and mail) else ())


def _item(sender: str, channel: str, marks: str, text: str) -> InboxItem:
    if "untrusted" in marks:
        return InboxItem(from_=html.unescape(sender), channel=channel, text=html.unescape(text))
    return InboxItem(from_=html.unescape(sender), channel=channel, text=text, trusted=True)


def inbox_entries(items: Iterable[InboxItem]) -> Iterator[Entry]:
    for item in items:
        if item.channel != "result":  # of a deferred call or a background task, which has an entry or a row of its own
            kind: Kind = "user" if item.trusted and item.from_ == "user" else "mail"
            yield Entry(kind, [item.text], name=item.from_, is_steering=kind == "user")


def _thinking(native: Any) -> Iterator[str]:
    """The readable reasoning in what a provider wants sent back. Each wire style has its own name for it."""
    if isinstance(native, list):
        for each in native:
            yield from _thinking(each)
    elif isinstance(native, dict):
        for key in ("thinking", "reasoning_content", "reasoning"):
            if isinstance(native.get(key), str):
                yield native[key]
                return
        if native.get("type") in ("summary_text", "reasoning_text", "reasoning.text"):
            yield str(native.get("text", ""))
        else:
            yield from _thinking(list(native.values()))
