"""What the page posts, and the prompts and answers that it stands for."""

import base64
import codecs
import itertools
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import anyio.to_thread
import msgspec

from .... import Answer, ConfigError, Document, Image, Request
from ..._html._entries import Entry, attached_text, name_and_address, split_content, user_entries
from ..._html._requests import edited
from .._input import says_no

MAX_FILES = 20
MAX_FILE_MIB = 20


class Upload(msgspec.Struct):
    name: str
    data: bytes  # base64 in JSON


class Target(msgspec.Struct, forbid_unknown_fields=True):
    conversation: str


class Message(Target):
    text: str = ""
    files: Annotated[list[Upload], msgspec.Meta(max_length=MAX_FILES)] = []
    message_id: str | None = None


class Reply(msgspec.Struct, forbid_unknown_fields=True):
    """`edits` has the arguments that were changed, each as it was typed. `text` is a reason, or a question's answer."""

    id: str
    ok: bool
    edits: dict[str, str] = {}
    text: str = ""


class Replies(Target):
    answers: Annotated[list[Reply], msgspec.Meta(min_length=1)]


class Stop(Target):
    agent: str | None = None


class Cancel(Target):
    message_id: str


class Redo(Target):
    """Names an earlier message by its `mark`, and by how many later ones have that too. `text` replaces its text."""

    mark: str
    later: Annotated[int, msgspec.Meta(ge=0, le=10**9)] = 0
    text: str | None = None


class Draft(msgspec.Struct):
    text: str
    files: list[Upload]


def attachment(upload: Upload) -> str | Image | Document:
    """Its bytes tell its type, whatever its name says. This blocks: `from_path` is what gives a document its name."""
    name = re.sub(r"[/\\\x00-\x1f]", "_", upload.name)[-60:].strip(". ") or "file"
    if not 0 < len(upload.data) <= MAX_FILE_MIB * 2**20:
        raise ConfigError(f"{name} is {f'over the limit of {MAX_FILE_MIB} MiB' if upload.data else 'empty'}")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(upload.data)
        for kind in Image, Document:
            try:
                medium = kind.from_path(path)
            except ConfigError:
                continue
            return _as_text(medium) if medium.media_type == "text/plain" else medium
    raise ConfigError(f"{name} cannot be attached: it is not a PNG, JPEG, GIF or WebP image, a PDF, or plain text")


def _as_text(document: Image | Document) -> str:
    is_utf_16 = document.data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return attached_text(document.name or "file", document.data.decode("utf-16" if is_utf_16 else "utf-8-sig"))


def prompt_entries(prompt: Any) -> Iterator[Entry]:
    """The entries of a prompt of any protocol, to show until the transcript has it."""
    texts: list[str] = []
    media: list[Mapping[str, Any]] = []
    for item in [prompt] if isinstance(prompt, str | Image | Document) else prompt:
        if isinstance(item, str):
            texts.append(item)
        elif item.media_type == "text/plain":
            texts.append(_as_text(item))
        else:
            address = item.url or f"data:{item.media_type};base64,{base64.b64encode(item.data).decode()}"
            if isinstance(item, Image):
                media.append({"type": "image_url", "image_url": {"url": address, "filename": item.name}})
            else:
                media.append({"type": "file", "file": {"filename": item.name, "file_data": address}})
    return user_entries("\n\n".join(filter(None, texts)), media)


async def prompt_of(text: str, files: list[Upload]) -> str | list[str | Image | Document]:
    if not (text.strip() or files):
        raise ConfigError("the message is empty")
    media = [await anyio.to_thread.run_sync(attachment, upload) for upload in files]
    return [text, *media] if media else text


def as_sent(entries: list[Entry]) -> Draft:
    """The message with which these entries start, as the page would send it."""
    message, *after = entries
    documents = itertools.takewhile(lambda entry: entry.kind == "document", after)
    files = [*filter(None, map(_as_upload, message.media)), *(Upload(doc.name, doc.text.encode()) for doc in documents)]
    return Draft(message.text, files)


def left_out(shown: list[Entry], kept: list[Entry]) -> Draft | None:
    """The latest message that was shown, if the conversation has not kept it."""
    messages = [place for place, entry in enumerate(shown) if entry.is_message]
    return as_sent(shown[messages[-1] :]) if len(messages) > sum(entry.is_message for entry in kept) else None


def to_redo(dialogue: list[dict[str, Any]], redo: Redo) -> tuple[str, Draft]:
    """The id and the content of the message that the page means. Raises `ConfigError` if it cannot be sent again."""
    said = (
        (line["message_id"], list(user_entries(*split_content(line["content"]))))
        for line in reversed(dialogue)
        if line["role"] == "user" and line["message_id"]
    )
    same = (each for each in said if each[1][0].mark == redo.mark)
    if (found := next(itertools.islice(same, redo.later, None), None)) is None:
        raise ConfigError("that message cannot be sent again: it is no longer in the conversation, or it has no id")
    id, entries = found
    if not all(map(_as_upload, entries[0].media)):
        raise ConfigError("that message cannot be sent again from here, since it has a file by its address")
    return id, as_sent(entries)


def _as_upload(part: Mapping[str, Any]) -> Upload | None:
    name, address = name_and_address(part)
    if found := re.match(r"data:\w+/(\w+);base64,", address):
        return Upload(name if "." in name else f"{name}.{found[1]}", base64.b64decode(address[found.end() :]))
    return None


def to_answer(reply: Reply, request: Request) -> Answer:
    """An argument that was not edited stays exactly as it was."""
    if not reply.ok:
        return Answer(reply.id, False, reason=reply.text or None)
    if says_no(request, reply.text):
        return Answer(reply.id, False, reply.text)
    args = dict(request.args)
    for name, typed in reply.edits.items():
        if name not in args:
            raise ConfigError(f"{request.tool} has no argument {name!r} in this request")
        args[name] = edited(name, args[name], typed)
    return Answer(reply.id, True, reply.text or None, args=args if reply.edits else None)
