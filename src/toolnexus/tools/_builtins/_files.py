"""Reading and changing the files under one folder."""

import codecs
import contextlib
import os
import re
import shutil
import threading
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated

import msgspec
import trio

from ..._util._callbacks import on_trio
from ..._values._errors import ToolnexusError
from ..._values._media import Document, Image
from ..._values._media_bytes import IMAGE_TYPES, sniff
from ..._values._results import ToolResult, pending
from ..._values._tool_context import ToolContext
from . import _versions
from ._git_files import GitFiles
from ._paths import inside
from ._secret_files import has_secret_name, holds_secrets

PAGE_CHARS = 50_000
MAX_EDIT_BYTES = 32 * 2**20
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")

FilePath = Annotated[str, "Relative to the working folder."]
Positive = Annotated[int, msgspec.Meta(ge=1)]

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}

# Agents work at once, and two edits of one file must both hold.
_changing = threading.Lock()


Watch = Callable[[Path], AbstractContextManager[object]]


class Files:
    def __init__(self, root: Path, *, protect_git: bool = False, watch: Watch | None = None) -> None:
        self._root = root
        self._protect_git = protect_git
        self._watch: Watch = watch or contextlib.nullcontext

    def read(
        self,
        ctx: ToolContext,
        path: FilePath,
        offset: Annotated[Positive, "The first line."] = 1,
        limit: Annotated[Positive, "How many lines."] = 2000,
        column: Annotated[Positive, "Where to start in the first line."] = 1,
    ) -> str | Image | Document | ToolResult:
        """Read a text file, an image or a PDF. Long text comes in pages, and a note says how to get the next."""
        if not (wanted_file := inside(self._root, path)).exists():
            _versions.note_read(ctx, wanted_file)  # the model may now take the name for free
        target = self._existing(path)
        is_secret = has_secret_name(os.path.abspath(self._root / path)) or holds_secrets(str(target))
        if is_secret and not (ctx.answer and ctx.answer.ok):
            return pending(prompt="This file may hold secrets. Send it to the model?")
        _versions.note_read(ctx, target)  # first, so that a change during the read counts as unseen
        if medium := _medium(target):
            return medium
        page: list[str] = []
        room, line, position = PAGE_CHARS, 1, 1
        with target.open(encoding="utf-8-sig", errors="replace", newline="\n") as file:
            while True:
                wanted = (line, position) >= (offset, column)
                size = PAGE_CHARS if wanted or line < offset else min(PAGE_CHARS, column - position)
                if not (piece := file.readline(size)):
                    break
                if "\0" in piece:
                    raise ToolnexusError(f"{path!r} is binary, or text that is not UTF-8")
                if not wanted:
                    trio.from_thread.check_cancelled()
                elif len(piece) > room or line >= offset + limit:
                    where = f"offset={line}" + (f", column={position}" if position > 1 else "")
                    return f"{''.join(page)}\n[there is more: read again with {where}]"
                else:
                    page.append(piece)
                    room -= len(piece)
                line, position = (line + 1, 1) if piece.endswith("\n") else (line, position + len(piece))
        if not page and (offset, column) != (1, 1):
            raise ToolnexusError(f"that is past the end of {path!r}, which has {line - (position == 1)} lines")
        return "".join(page)

    @on_trio
    async def write(
        self,
        ctx: ToolContext,
        path: FilePath,
        content: str,
        exact: Annotated[bool, "Do not keep the old file's byte-order mark and CRLF line ends."] = False,
        file_version: str | None = None,  # from `VersionedArguments`, and not offered to the model
    ) -> str:
        """Create a file, or replace all of it. Missing folders are created."""

        def change() -> str:
            target = self._changeable(path)
            old = b""
            if target.exists():
                self._existing(path)
                if not exact and os.access(target, os.R_OK):
                    with target.open("rb") as file:
                        old = file.read(MAX_EDIT_BYTES)
            data = _in_the_form_of(old, content, path)
            _versions.check_unchanged(ctx, target, path, file_version)
            with self._watch(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                _replace(target, data)
            _versions.note_change(ctx, target, None)
            return f"wrote {len(data)} bytes to {path}"

        return await _to_the_end(change)

    @on_trio
    async def edit(
        self,
        ctx: ToolContext,
        path: FilePath,
        old_string: Annotated[str, msgspec.Meta(min_length=1), "The exact text to replace."],
        new_string: str,
        replace_all: bool = False,
        file_version: str | None = None,  # as for `write`
    ) -> str:
        """Replace text in a file. It must occur exactly once, unless replace_all is set."""

        def change() -> str:
            self._changeable(path)
            target = self._existing(path)
            if target.stat().st_size > MAX_EDIT_BYTES:
                raise ToolnexusError(f"{path!r} is over {MAX_EDIT_BYTES >> 20} MiB, too large to edit")
            # As bytes, so that all the rest of the file stays as it is, whatever its encoding.
            before, data = _versions.version_of(target), target.read_bytes()
            if (encoding := _mark_of(data)[1]) != "utf-8":
                raise ToolnexusError(f"{path!r} is {encoding.upper()}, and only UTF-8 can be edited")
            if not new_string.isascii() and not data.isascii() and data.decode(errors="ignore").isascii():
                raise ToolnexusError(f"{path!r} is not UTF-8, so only ASCII can be added without mixing encodings")
            new_lines = re.split(rb"\r?\n", new_string.encode())
            old = re.compile(rb"\r?\n".join(map(re.escape, re.split(rb"\r?\n", old_string.encode()))))
            usual = b"\r\n" if data.count(b"\r\n") * 2 > data.count(b"\n") else b"\n"

            def replacement(match: re.Match[bytes]) -> bytes:
                own = re.search(rb"\r?\n", match[0])
                return (own[0] if own else usual).join(new_lines)

            changed, count = old.subn(replacement, data)
            if count == 0:
                raise ToolnexusError(f"old_string is not in {path!r}; read the file and copy the text exactly")
            if count > 1 and not replace_all:
                raise ToolnexusError(f"old_string is in {path!r} {count} times; give more of it, or set replace_all")
            if replace_all:
                _versions.check_only_own_edits(ctx, target, path, file_version)
            with self._watch(target):
                _replace(target, changed)
            _versions.note_change(ctx, target, before)
            return f"replaced {count} in {path}"

        return await _to_the_end(change)

    def _changeable(self, path: str) -> Path:
        target = inside(self._root, path)
        if self._protect_git:
            parts = target.relative_to(self._root).parts
            if ".git" in parts or any(map(target.is_relative_to, GitFiles(self._root).protected)):
                raise ToolnexusError(f"{path!r} is one of git's own files, which the sandbox keeps read-only")
        return target

    def _existing(self, path: str) -> Path:
        target = inside(self._root, path)
        if not target.is_file():  # opening a pipe would never return
            raise ToolnexusError(f"{path!r} is not a file" if target.exists() else f"{path!r} does not exist")
        return target


def _medium(file: Path) -> Image | Document | None:
    """Return the file as an image or a PDF, if its name or first bytes say so. Raises if the content is invalid."""
    with file.open("rb") as opened:
        start = opened.read(2048)
    suffix = file.suffix.lower()
    if suffix == ".pdf" or start.startswith(b"%PDF-"):
        return Document.from_path(file)
    if suffix in _IMAGE_SUFFIXES or (b"\0" in start and sniff(start) in IMAGE_TYPES):
        return Image.from_path(file)
    return None


def _mark_of(data: bytes) -> tuple[bytes, str]:
    """The byte-order mark, if any, and the encoding."""
    return next(((mark, encoding) for mark, encoding in _MARKS.items() if data.startswith(mark)), (b"", "utf-8"))


def _in_the_form_of(old: bytes, content: str, path: str) -> bytes:
    """Encode new content with the old file's byte-order mark and line ends, which a model cannot see."""
    mark, encoding = _mark_of(old)
    if "\ufffd" in content and old.decode(encoding, "replace") != old.decode(encoding, "ignore"):
        raise ToolnexusError(
            f"{path!r} has bytes that are not UTF-8, which read shows as U+FFFD, and writing that back would lose "
            "them; use edit, or set exact"
        )
    text = old.decode(encoding, "ignore")
    if "\r" not in content and text.count("\r\n") * 2 > text.count("\n"):
        content = content.replace("\n", "\r\n")
    return mark + (content.removeprefix("\ufeff") if mark else content).encode(encoding)


async def _to_the_end(change: Callable[[], str]) -> str:
    """Make a change to a file. A cancellation waits for a change that has begun, so that none happens afterwards."""

    def locked() -> str:
        with _changing:
            trio.from_thread.check_cancelled()
            return change()

    return await trio.to_thread.run_sync(locked)


def _replace(target: Path, data: bytes) -> None:
    existed = target.exists()
    if existed and not os.access(target, os.W_OK):
        raise ToolnexusError(f"{target.name!r} is read-only")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if existed:
                shutil.copymode(target, draft)  # before there is anything to read
            file.write(data)
            file.flush()
            if existed:
                _copy_attributes(target, draft)
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _copy_attributes(target: Path, draft: Path) -> None:
    """Copy the owner and group if allowed, the mode, and the extended attributes, which hold Linux's ACLs."""
    if hasattr(os, "chown"):
        status = target.stat()
        for owner in (status.st_uid, -1):  # only root may give a file away, but a member may set its group
            with contextlib.suppress(OSError):
                os.chown(draft, owner, status.st_gid)
    with contextlib.suppress(OSError):
        shutil.copystat(target, draft)
    os.utime(draft)  # copystat has set the old times, and build tools must see a change
