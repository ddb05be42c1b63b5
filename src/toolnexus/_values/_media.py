"""`Image` and `Document`, and the message parts that they become in a transcript.

A message's content is a string, or a list of parts in OpenAI's chat shape, in user and tool messages alike:

    {"type": "text", "text": text}
    {"type": "image_url", "image_url": {"url": url}, "tokens"?: n}
    {"type": "file", "file": {"filename": name, "file_data": url}, "tokens"?: n}

A `url` is a data URL, or an address that the provider fetches. `tokens` is our estimate, and is never sent.
"""

import binascii
import codecs
import os
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import attrs

from ._errors import ConfigError
from ._media_bytes import (
    HEADER_BYTES,
    IMAGE_TYPES,
    PAGE_TOKENS,
    PDF,
    UNSEEN_IMAGE_TOKENS,
    UNSEEN_PAGES,
    image_tokens,
    pdf_tokens,
    sniff,
)
from ._text import check_length, encodable

Part = dict[str, Any]

MAX_MEDIA_BYTES = 20 * 1024 * 1024
MAX_PROMPT_MEDIA_BYTES = 100 * 1024 * 1024  # of all the media in one prompt
TOKENS = "tokens"
_TEXT = "text/plain"
# A hook may write parts in any provider's shape.
_IMAGE_PARTS = ("image_url", "image", "input_image")
_DOCUMENT_PARTS = ("file", "document", "input_file")


@attrs.frozen(init=False, repr=False)
class _Medium:
    data: bytes  # empty for a URL
    media_type: str | None  # None for a URL
    url: str | None
    name: str | None  # of the file that it was read from

    _TYPES: ClassVar[tuple[str, ...]]

    def __init__(self, data: bytes, media_type: str, *, name: str | None = None) -> None:
        what = type(self).__name__
        if not isinstance(data, bytes | bytearray | memoryview):
            raise ConfigError(f"{what} takes bytes, not {type(data).__name__}: see {what}.from_path and from_url")
        _check_size(f"the {what.lower()}", memoryview(data).nbytes)
        claimed = str(media_type).partition(";")[0].strip().lower().replace("image/jpg", "image/jpeg")
        if claimed not in self._TYPES:
            raise ConfigError(f"unknown media type {media_type!r} for {what}: choose from {', '.join(self._TYPES)}")
        data = bytes(data)
        if not (_is_text(data) if claimed == _TEXT else sniff(data) == claimed):
            found = f"they look like {sniff(data)}" if sniff(data) else "they are something else"
            raise ConfigError(f"the bytes are not {claimed}, as they claim: {found if data else 'there are none'}")
        if claimed == _TEXT:
            check_length("the document", len(_decoded(data)))
        self.__attrs_init__(data, claimed, None, name and encodable(name))

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file, and detect its media type from its bytes. This call blocks.

        Raises `ConfigError` if the file cannot be read, or its content is not supported.
        """
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"{cls.__name__}.from_path takes a path, not {type(path).__name__}")
        path = os.fspath(path)
        if not os.path.isfile(path):  # opening a pipe could block for ever
            raise ConfigError(f"cannot read {path!r}: {'not a file' if os.path.exists(path) else 'no such file'}")
        try:
            _check_size(repr(path), os.path.getsize(path))
            with open(path, "rb") as file:
                data = file.read(MAX_MEDIA_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"cannot read {path!r}: {error.strerror}") from error
        media_type = sniff(data) or (None if path.lower().endswith(".pdf") or not _is_text(data) else _TEXT)
        if media_type not in cls._TYPES:
            wanted = ", ".join(kind for kind in cls._TYPES if kind == PDF or not path.lower().endswith(".pdf"))
            raise ConfigError(
                f"the bytes of {path!r} are {media_type or 'of an unknown media type'}, "
                f"and not {wanted or ', '.join(cls._TYPES)}"
            )
        return cls(data, media_type, name=os.path.basename(path))

    @classmethod
    def from_url(cls, url: str) -> Self:
        """Refer to a URL, which the provider fetches; toolnexus never does. A base64 data URL is decoded instead."""
        if isinstance(url, str) and url.startswith("data:"):
            media_type, encoded = split_data_url(url)
            _check_size("the data URL", len(encoded) * 3 // 4 - 2)
            try:
                data = binascii.a2b_base64(encoded, strict_mode=True)
            except ValueError as error:
                raise ConfigError(f"the data URL is not valid base64: {error}") from None
            return cls(data, media_type)
        scheme, _, rest = url.partition("://") if isinstance(url, str) else ("", "", "")
        if scheme.lower() not in ("http", "https") or not rest or not url.isprintable():
            raise ConfigError(f"{cls.__name__}.from_url takes an http:// or https:// address, or a data URL")
        medium = cls.__new__(cls)
        medium.__attrs_init__(b"", None, url, None)
        return medium

    def __repr__(self) -> str:
        shown = self.url.partition("?")[0] if self.url else f"{self.media_type}, {len(self.data):,} bytes"
        return f"<{type(self).__name__} {shown}>"

    def _as_url(self) -> str:
        return self.url or f"data:{self.media_type};base64,{binascii.b2a_base64(self.data, newline=False).decode()}"


class Image(_Medium):
    """A PNG, JPEG, GIF or WebP image, for a prompt or a tool's result.

    Raises `ConfigError` for another media type, for bytes that do not match the type, and for more than 20 MiB.
    """

    __slots__ = ()
    _TYPES = IMAGE_TYPES

    def _part(self) -> Part:
        return {"type": "image_url", "image_url": {"url": self._as_url()}, TOKENS: image_tokens(self.data)}


class Document(_Medium):
    """A PDF, or plain text in UTF-8 or in UTF-16 with a byte order mark, for a prompt or a tool's result.

    Raises `ConfigError` for another media type, for bytes that do not match the type, and for more than 20 MiB or
    10 million characters.
    """

    __slots__ = ()
    _TYPES = (PDF, _TEXT)

    def _part(self) -> Part:
        if self.media_type == _TEXT:  # as text, which every model takes
            heading = f"[document {self.name}]" if self.name else "[document]"
            return {"type": "text", "text": f"{heading}\n{_decoded(self.data)}"}
        name = self.name if self.name and self.name.lower().endswith(".pdf") else "document.pdf"
        return {"type": "file", "file": {"filename": name, "file_data": self._as_url()}, TOKENS: pdf_tokens(self.data)}


Prompt = str | Image | Document | Sequence[str | Image | Document]


def _check_size(what: str, size: int) -> None:
    if size > MAX_MEDIA_BYTES:
        raise ConfigError(f"{what} is too large: {size:,} bytes, over the limit of {MAX_MEDIA_BYTES >> 20} MiB")


def _is_text(data: bytes) -> bool:
    try:
        return "\0" not in _decoded(data)
    except UnicodeDecodeError:
        return False


def _decoded(data: bytes) -> str:
    return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")


def to_content(prompt: object) -> str | list[Part]:
    """A `Prompt` as the content of a message. Without an image or a PDF in it, that is a string."""
    if isinstance(prompt, str):
        check_length("the prompt", len(prompt))
        return encodable(prompt)
    items = [prompt] if isinstance(prompt, _Medium) else prompt
    wanted = "a prompt must be a string, or an Image, a Document or a list of those"
    if not isinstance(items, Sequence) or isinstance(items, bytes | bytearray | memoryview):
        raise ConfigError(f"{wanted}, not {type(prompt).__name__}")
    if not items:
        raise ConfigError(f"{wanted}, not an empty {type(prompt).__name__}")
    _check_total_size(items)
    parts: list[Part] = []
    for item in items:
        if isinstance(item, Image | Document):
            parts.append(item._part())
        elif not isinstance(item, str):
            raise ConfigError(f"{wanted}, not a {type(prompt).__name__} with {type(item).__name__} in it")
        elif item:
            parts.append({"type": "text", "text": encodable(item)})
    return parts if any(map(kind_of, parts)) else "\n\n".join(part["text"] for part in parts)


def _check_total_size(items: Sequence[object]) -> None:
    media = [item for item in items if isinstance(item, _Medium)]
    if (size := sum(len(medium.data) for medium in media)) > MAX_PROMPT_MEDIA_BYTES:
        raise ConfigError(
            f"the prompt's files are too large: {size:,} bytes, over the limit of {MAX_PROMPT_MEDIA_BYTES >> 20} MiB"
        )
    in_documents = sum(len(_decoded(medium.data)) for medium in media if medium.media_type == _TEXT)
    check_length("the prompt", in_documents + sum(len(item) for item in items if isinstance(item, str)))


def text_of(content: object) -> str:
    """The text of a message's content, with a short mark on a line of its own for each medium."""
    if not isinstance(content, list):
        return str(content or "")
    return "\n".join(str(part.get("text") or _mark(part)) if isinstance(part, dict) else str(part) for part in content)


def _mark(part: Part) -> str:
    return "" if part.get("type") == "text" else f"[{kind_of(part) or part.get('type')}]"


def kind_of(part: object) -> str | None:
    """`"image"` or `"document"`, or `None` for a part that is neither."""
    kind = part.get("type") if isinstance(part, dict) else None
    return "image" if kind in _IMAGE_PARTS else "document" if kind in _DOCUMENT_PARTS else None


def url_of(part: Part) -> str:
    """Where a medium's bytes are, or "" for one that the provider holds."""
    holder = part.get("image_url") or part.get("file") or part.get("source") or part
    if not isinstance(holder, dict):
        return str(holder)
    if holder.get("type") == "base64":
        return f"data:{holder.get('media_type')};base64,{holder.get('data')}"
    return str(holder.get("url") or holder.get("file_data") or holder.get("file_url") or "")


def split_data_url(url: str) -> tuple[str, str]:
    """The media type and the base64."""
    head, _, encoded = url.partition(",")
    return head.removeprefix("data:").partition(";")[0], encoded


def without_estimate(part: Any) -> Any:
    """A part as a provider or an in-process model may see it."""
    return {key: value for key, value in part.items() if key != TOKENS} if kind_of(part) else part


def has_media(content: object) -> bool:
    return isinstance(content, list) and any(map(kind_of, content))


def shown_after_result(call_id: str, content: list[Part]) -> list[Part]:
    """A tool result's media as parts of a user message, where the result itself may have only text."""
    heading = {"type": "text", "text": f"Attached to the result of the tool call {call_id}:"}
    return [heading, *map(without_estimate, filter(kind_of, content))]


def media_tokens(part: Part) -> int:
    """About how many tokens a medium takes, by its pixels or pages."""
    if type(known := part.get(TOKENS)) is int:
        return known
    url, image = url_of(part), kind_of(part) == "image"
    try:
        encoded = split_data_url(url)[1] if url.startswith("data:") else ""
        return (
            image_tokens(binascii.a2b_base64(encoded[: HEADER_BYTES // 3 * 4]))
            if image
            else pdf_tokens(binascii.a2b_base64(encoded))
        )
    except ValueError:
        return UNSEEN_IMAGE_TOKENS if image else UNSEEN_PAGES * PAGE_TOKENS
