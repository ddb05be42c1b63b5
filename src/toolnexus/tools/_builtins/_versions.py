"""Keeps `write`, and `edit` with `replace_all`, from changing content that neither the model nor the approver has seen.

A version is a short digest of a file. Two are compared with the file just before it is replaced: the version that the
agent last read, which this process remembers, and the version that was there when approval was asked. The second is in
the request's arguments, so it also holds when the answer comes days later, to another process.
"""

import contextlib
import hashlib
import threading
from pathlib import Path
from typing import Any

from ..._values._errors import ToolnexusError
from ..._values._tool_context import ToolContext
from .._arguments import Arguments
from ._paths import inside

ABSENT = "absent"
PINNED = "file_version"

_MAX_HASHED_BYTES = 2**20  # a version is also taken in the event loop, so a larger file is known by its size and time
_MAX_REMEMBERED = 20_000
_ANYONE = ""

# By agent and file, oldest first. It is shared, since `read` and `write` may come from two calls of `builtin_tools`.
_seen: dict[tuple[str, Path], str] = {}
_lock = threading.Lock()


def version_of(file: Path) -> str:
    try:
        status = file.stat()
    except (FileNotFoundError, NotADirectoryError):
        return ABSENT
    data = f"{status.st_size} {status.st_mtime_ns}".encode()
    if file.is_file() and status.st_size <= _MAX_HASHED_BYTES:
        with contextlib.suppress(OSError):
            data = file.read_bytes()
    return hashlib.sha256(data).hexdigest()[:16]


def note_read(ctx: ToolContext, file: Path) -> None:
    _note({_agent(ctx), _ANYONE}, file, version_of(file))


def note_change(ctx: ToolContext, file: Path, before: str | None) -> None:
    """The agent has changed the file. After an edit of the version `before`, it knows the result if it knew that."""
    knowing = {who for who in (_agent(ctx), _ANYONE) if (seen := _seen.get((who, file))) and before in (None, seen)}
    if before is None and ctx.call_id:
        knowing.add(_agent(ctx))
    if before:
        knowing.add(_after_edit(ctx, before))
    _note(knowing, file, version_of(file))


def check_only_own_edits(ctx: ToolContext, file: Path, path: str, approved: str | None) -> None:
    """Raise if anything but the agent's own edits has changed the file since the version that was approved."""
    now, version, passed = version_of(file), approved, set()
    while version and version != now and version not in passed:
        passed.add(version)
        version = _seen.get((_after_edit(ctx, version), file))
    if approved and version != now:
        raise ToolnexusError(
            f"{path!r} has changed since this edit was proposed, so nothing was replaced; "
            "read it again, and keep what others have changed"
        )


def _after_edit(ctx: ToolContext, version: str) -> str:
    """The name under which `_seen` has what the agent's edit made of this version."""
    return f"{_agent(ctx)} after {version}"


def check_unchanged(ctx: ToolContext, file: Path, path: str, approved: str | None) -> None:
    """Raise if replacing the file would lose a change."""
    now, own = version_of(file), _seen.get((_agent(ctx), file))
    if now == own:
        return
    read = None if now == ABSENT else own or _seen.get((_ANYONE, file))
    if approved not in (None, now) or read not in (None, now):
        how = "appeared" if ABSENT in (approved, read) else "been deleted" if now == ABSENT else "changed"
        raise ToolnexusError(
            f"{path!r} has {how} since it was read or this write was proposed, so nothing was written; "
            "read it again, and keep what others have changed"
        )


def _agent(ctx: ToolContext) -> str:
    return ctx.call_id.rpartition(":")[0]  # the run and the handle


def _note(agents: set[str], file: Path, version: str) -> None:
    with _lock:
        for who in agents:
            _seen.pop((who, file), None)
            _seen[who, file] = version
        while len(_seen) > _MAX_REMEMBERED:
            del _seen[next(iter(_seen))]


class VersionedArguments:
    """The arguments of `write` or `edit`. Those that an approver sees also name the version that is to be replaced."""

    def __init__(self, root: Path, own: Arguments) -> None:
        self._root, self._own = root, own

    def prepare(self, args: object, written: str = "") -> dict[str, Any]:
        return self._own.prepare(_unpinned(args)) | _pin_in(args)  # an approver's edit keeps it

    def pinned(self, args: object, prepared: dict[str, Any] | None = None) -> dict[str, Any]:
        prepared = self.prepare(args) if prepared is None else prepared
        shown: dict[str, Any] = _unpinned(self._own.pinned(_unpinned(args), _unpinned(prepared)))
        return shown | (_pin_in(prepared) or self._pin(shown))

    def prepare_pinned(self, args: object, pinned: dict[str, Any]) -> dict[str, Any]:
        return self._own.prepare_pinned(_unpinned(args), pinned | {PINNED: None}) | _pin_in(pinned)

    def _pin(self, shown: dict[str, Any]) -> dict[str, str]:
        if shown.get("replace_all") is False:  # one match is all that such an edit can change
            return {}
        try:
            now = version_of(file := inside(self._root, shown["path"]))
        except (ToolnexusError, OSError, ValueError):  # the call itself will say why
            return {}
        return {PINNED: now if now == ABSENT or "replace_all" in shown else _seen.get((_ANYONE, file), now)}


def _unpinned(args: Any) -> Any:
    return {name: value for name, value in args.items() if name != PINNED} if isinstance(args, dict) else args


def _pin_in(args: object) -> dict[str, str]:
    return {PINNED: args[PINNED]} if isinstance(args, dict) and isinstance(args.get(PINNED), str) else {}
