"""Whether `git diff`, `git show` or `git log -p` would print a file of secrets, which `read` asks about first."""

import os
import re
import subprocess
from pathlib import Path

import trio

from ... import holds_secrets

_SECONDS = 5  # a command that takes longer to check is asked about
_PATCH = re.compile(r"-[nsbw]*[puU].*|--patch|--check")
_SUMMARY = re.compile(r"-s|--(stat|shortstat|numstat|name-only|name-status|no-patch)")
_FORMAT = re.compile(r"--(oneline|graph|decorate|pretty=.*|format=.*)")
_PRIVATE_KEY = re.compile(r"PRIVATE KEY( BLOCK)?-----(\s|\\[rn]|[-+]){1,40}\w")


async def may_show_secrets(verb: str, words: list[str], folder: Path) -> bool:
    """For a git command that changes nothing. If git cannot tell, it may."""
    if verb == "status":
        return False
    with trio.move_on_after(_SECONDS):
        try:
            return await _shows_secrets(verb, words, folder)
        except (OSError, subprocess.CalledProcessError):
            pass
    return True


async def _shows_secrets(verb: str, words: list[str], folder: Path) -> bool:
    end = words.index("--") if "--" in words else len(words)
    options, paths = words[:end], words[end:]
    if verb != "log" and await _names_a_blob(options, folder):
        return True
    if not any(map(_PATCH.fullmatch, options)) and (verb == "log" or any(map(_SUMMARY.fullmatch, options))):
        return False

    chosen = [word for word in options if not any(kind.fullmatch(word) for kind in (_PATCH, _SUMMARY, _FORMAT))] + paths
    plainly = ["-c", "diff.relative=false", verb, "--no-renames", "--no-color", "--no-ext-diff", "--format="]
    if _PRIVATE_KEY.search(await _git(folder, *plainly, "--patch", *chosen)):
        return True
    names = await _git(folder, *plainly, "--name-only", "-z", *chosen)
    top = Path((await _git(folder, "rev-parse", "--show-toplevel")).removesuffix("\n"))
    files = {str(top / name.strip("\n")) for name in names.split("\0") if name.strip("\n")}
    return await trio.to_thread.run_sync(lambda: any(map(holds_secrets, files)), abandon_on_cancel=True)


async def _names_a_blob(words: list[str], folder: Path) -> bool:
    """A blob is a file's content with no name to go by."""
    revisions = "".join(f"{each}^{{}}\n" for word in words if word[:1] != "-" for each in re.split(r"\.\.+", word))
    return "blob" in (await _git(folder, "cat-file", "--batch-check=%(objecttype)", stdin=revisions)).splitlines()


async def _git(folder: Path, *words: str, stdin: str = "") -> str:
    done = await trio.run_process(
        ["git", *words], cwd=folder, stdin=os.fsencode(stdin), capture_stdout=True, stderr=subprocess.DEVNULL
    )
    return os.fsdecode(done.stdout)
