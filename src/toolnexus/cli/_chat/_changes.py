"""`/diff`: what git has not got yet, and the conversation's edits of the files that git does not track."""

import os
import subprocess
from pathlib import Path

import trio
from rich.text import Text

from .._text import count
from ._diff import coloured, diff_since
from ._undo import Edits

MAX_LINES = 5000


async def show_changes(edits: Edits) -> Text:
    patch = await _git("diff", "--no-color", "--no-ext-diff", "--relative", "HEAD", "--")
    lines = [line.removesuffix("\r") for line in (patch or "").split("\n")[:-1]]
    tracked = await _listed() if patch is not None else set()
    originals = {path: data for path, data in edits.originals().items() if path not in tracked}
    for path, original in sorted(originals.items()):
        if diff := await trio.to_thread.run_sync(diff_since, path, original):
            lines += [os.path.relpath(path) + " (new)" * (original is None), *diff]
    if patch is not None:
        others = await _listed("--others", "--exclude-standard", "--directory", "--no-empty-directory")
        lines += [f"! not in git: {os.path.relpath(path)}" for path in sorted(others - originals.keys())]
    if len(lines) > MAX_LINES:
        lines[MAX_LINES:] = [f"! and {count(len(lines) - MAX_LINES, 'more line')}"]
    return Text("\n").join(coloured(lines or ["No file has changed."]))


async def _listed(*options: str) -> set[Path]:
    names = await _git("ls-files", "-z", *options) or ""
    return {Path.cwd() / name for name in names.split("\0") if name}


async def _git(*words: str) -> str | None:
    """Git's output, or `None` where there is no git, no repository or no commit."""
    try:
        done = await trio.run_process(["git", *words], capture_stdout=True, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(done.stdout)
