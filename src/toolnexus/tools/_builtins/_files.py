"""Reading and changing the files under one folder."""

import os
import re
import shutil
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec
import trio

from ..._base._callbacks import on_trio
from ..._base._errors import ToolnexusError

PAGE_CHARS = 50_000
MAX_EDIT_BYTES = 32 * 2**20

FilePath = Annotated[str, "Relative to the working folder."]
Positive = Annotated[int, msgspec.Meta(ge=1)]

# The calls of one reply run at once, and two edits of one file must both hold.
_changing = threading.Lock()


def inside(root: Path, path: str) -> Path:
    """The real path, with every link followed, if that is under `root`."""
    real = Path(os.path.realpath(root / path))
    if not real.is_relative_to(root):
        raise ToolnexusError(f"{path!r} is outside the working folder")
    # At a loop `realpath` gives up, and leaves the links in the rest of the path unfollowed.
    if any(map(os.path.islink, (real, *real.parents))):
        raise ToolnexusError(f"{path!r} leads through a loop of symbolic links")
    return real


class Files:
    def __init__(self, root: Path) -> None:
        self._root = root

    def read(
        self,
        path: FilePath,
        offset: Annotated[Positive, "The first line."] = 1,
        limit: Annotated[Positive, "How many lines."] = 2000,
        column: Annotated[Positive, "Where to start in the first line."] = 1,
    ) -> str:
        """Read a text file. A long one comes in pages, and a note at the end says how to get the next."""
        page: list[str] = []
        room, line, position = PAGE_CHARS, 1, 1
        with self._existing(path).open(encoding="utf-8-sig", errors="replace", newline="\n") as file:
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
    async def write(self, path: FilePath, content: str) -> str:
        """Create a file, or replace all of it. Missing folders are created."""

        def change() -> str:
            target = inside(self._root, path)
            if target.exists():
                self._existing(path)
            data = content.encode()
            target.parent.mkdir(parents=True, exist_ok=True)
            _replace(target, data)
            return f"wrote {len(data)} bytes to {path}"

        return await _to_the_end(change)

    @on_trio
    async def edit(
        self,
        path: FilePath,
        old_string: Annotated[str, msgspec.Meta(min_length=1), "The exact text to replace."],
        new_string: str,
        replace_all: bool = False,
    ) -> str:
        """Replace text in a file. It must occur exactly once, unless replace_all is set."""

        def change() -> str:
            target = self._existing(path)
            if target.stat().st_size > MAX_EDIT_BYTES:
                raise ToolnexusError(f"{path!r} is over {MAX_EDIT_BYTES >> 20} MiB, too large to edit")
            # As bytes, so that all the rest of the file stays as it is, whatever its encoding.
            data = target.read_bytes()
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
            _replace(target, changed)
            return f"replaced {count} in {path}"

        return await _to_the_end(change)

    def _existing(self, path: str) -> Path:
        target = inside(self._root, path)
        if not target.is_file():  # opening a pipe would never return
            raise ToolnexusError(f"{path!r} is not a file" if target.exists() else f"{path!r} does not exist")
        return target


async def _to_the_end(change: Callable[[], str]) -> str:
    """A cancel waits for a change that has begun, so that none lands after it."""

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
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
