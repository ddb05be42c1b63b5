"""What a call of the built-in `edit` or `write` would do to its file, as a coloured diff."""

import difflib
import errno
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rich.text import Text

from .._text import exact

MAX_FILE_BYTES = 32 * 2**20
CONTEXT = 3
MAX_MATCHED_LINES = 2000  # difflib's time grows with the square of this, or worse
_COLOURS = {"+": "green", "-": "red", "@": "cyan", "!": "yellow"}


def file_in(root: Path, path: object) -> Path | None:
    """The file that the tools would change for this path, or `None` if they would refuse it."""
    try:
        real = Path(os.path.realpath(root / str(path)))
    except ValueError:  # such as a null byte
        return None
    return real if real.is_relative_to(root) else None


def refuse_open_database(path: Path) -> None:
    """Raise `OSError` for a SQLite file in use, such as the store. Reading it would drop this process's locks on it."""
    if os.path.isfile(re.sub(r"-(wal|shm|lock)$", "", os.path.realpath(path)) + "-shm"):
        raise OSError(errno.EBUSY, "it belongs to a database that is open")


def read_file(path: Path) -> bytes | None:
    """Read a file, or return `None` if it does not exist. Raises `OSError` if it cannot be read."""
    refuse_open_database(path)
    if not path.exists():
        return None
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise OSError(f"it is not an ordinary file, or is over {MAX_FILE_BYTES >> 20} MiB")
    return path.read_bytes()


def proposed_diff(root: Path, tool: str, args: Mapping[str, Any]) -> list[Text]:
    """The diff, with every changed line, and invisible characters escaped. It reads the file, and so blocks."""
    try:
        if (path := file_in(root, args["path"])) is None:
            raise OSError("it is outside the working folder")
        data = read_file(path)
        old, remark = _text(data or b""), "! a new file" if data is None else ""
    except OSError as error:
        old, remark = "", f"! the file cannot be compared: {error.strerror or error}"
    if tool == "write":
        new = _plain(args["content"])
    else:
        wanted, new = _plain(args["old_string"]), _plain(args["new_string"])
        if (found := old.count(wanted)) == 1 or (found and args.get("replace_all")):
            new = old.replace(wanted, new)
        else:
            old, remark = wanted, f"! this would fail now: the old text is in the file {found} times"
    lines = [*filter(None, [remark]), *_unified(old, new)] or ["! no line changes"]
    return coloured(lines)


def diff_since(path: Path, original: bytes | None) -> list[str]:
    """The lines of a diff from earlier content to the file as it is. It reads the file, and so blocks."""
    try:
        return list(_unified(_text(original or b""), _text(read_file(path) or b"")))
    except OSError as error:
        return [f"! the file cannot be compared: {error.strerror or error}"]


def coloured(lines: Iterable[str]) -> list[Text]:
    return [Text(exact(line.replace("\t", "→   ")), _COLOURS.get(line[:1], "")) for line in lines]


def _text(data: bytes) -> str:
    is_wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    return _plain(data.decode("utf-16" if is_wide else "utf-8-sig", "replace"))


def _plain(text: str) -> str:
    """The tools keep a file's own line ends."""
    return text.replace("\r\n", "\n")


def _equal_lines(old: list[str], new: list[str]) -> int:
    """How many the two have in common at their start."""
    return next((at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))


def _unified(old_text: str, new_text: str) -> Iterator[str]:
    old, new = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (old_text, new_text))
    # Only the stretch that differs goes to difflib, so that a small edit of a huge file is quick.
    head = _equal_lines(old, new)
    tail = _equal_lines(old[head:][::-1], new[head:][::-1])
    skip, drop = max(head - CONTEXT, 0), max(tail - CONTEXT, 0)
    old, new = old[skip : len(old) - drop], new[skip : len(new) - drop]
    hunks: Any = [[("replace", 0, len(old), 0, len(new))]]
    if min(len(old), len(new)) <= MAX_MATCHED_LINES:
        hunks = difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(CONTEXT)
    for hunk in hunks:
        yield f"@@ line {skip + hunk[0][1] + 1} @@"
        for kind, a, b, c, d in hunk:
            for sign, lines in [(" ", old[a:b])] if kind == "equal" else [("-", old[a:b]), ("+", new[c:d])]:
                yield from (sign + line.removesuffix("\n") for line in lines)
                if sign != " " and lines and not lines[-1].endswith("\n"):
                    yield "\\ no newline at the end"
