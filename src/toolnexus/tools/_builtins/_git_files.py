"""Git's own files under a folder: each `.git`, and the hooks and configuration that are kept elsewhere.

Whoever can write them can destroy the history, or run a program the next time that the user runs git, outside any
sandbox. They are looked for before each command, so an earlier command must have no way to hide them from the search.
"""

import contextlib
import os
import re
from pathlib import Path

from ..._values._errors import ToolnexusError

_DEPTH = 2  # how many folders below the root a repository is looked for
_USER_CONFIGS = ("~/.gitconfig", "~/.config/git/config")
_SETTING = re.compile(r'^\s*(?:\[[^]\n]*\]\s*)?(hookspath|path)\s*=\s*"?([^"#;\n]*[^"#;\s])', re.I | re.M)


class GitFiles:
    """Finds git's files on disk, and so blocks.

    It does not run git, since the `git` on the PATH may be in the folder.
    """

    def __init__(self, root: Path) -> None:
        self.protected: set[Path] = set()  # real paths under the root, which need not exist
        self.configs: set[Path] = set()  # real paths, also outside the root
        self._root = root
        self._read: set[tuple[Path, Path]] = set()
        if _is_locked(root):
            raise ToolnexusError("the working folder cannot be listed, so git's files in it cannot be protected")
        for above in root.parents:  # its hooks may be in our folder
            self._add_config(above / ".git/config", above)
        self._look_in(root, _DEPTH)

    def _look_in(self, folder: Path, depth: int) -> None:
        if _is_locked(folder):
            return self._add(folder)
        if folder == self._root or os.path.lexists(folder / ".git"):
            self._add_work_tree(folder)
        for inner in _folders_in(folder) if depth else ():
            if inner.name != ".git":
                self._look_in(inner, depth - 1)

    def _add_work_tree(self, folder: Path) -> None:
        for config in _USER_CONFIGS:
            self._add_config(Path(os.path.expanduser(config)), folder)
        git = folder / ".git"
        if os.path.isfile(git):  # of a submodule or a linked work tree: it names the real folder
            self._add(git)
            git = folder / _text(git).removeprefix("gitdir:").strip()
        self._add_git_dir(git, folder)

    def _add_git_dir(self, git: Path, work_tree: Path) -> None:
        git = Path(os.path.realpath(git))
        self._add(git)
        self._add_hooks(git / "hooks")
        for name in "config", "config.worktree":
            self._add_config(git / name, work_tree)

    def _add_config(self, config: Path, work_tree: Path) -> None:
        """The file, the files that it includes, and the folder that it names for hooks."""
        if (seen := (Path(os.path.realpath(config)), work_tree)) in self._read:
            return
        self._read.add(seen)
        self.configs.add(seen[0])
        self._add(config)
        for name, value in _SETTING.findall(_text(config)):
            if name.lower() == "path":
                self._add_config(config.parent / os.path.expanduser(value), work_tree)
            else:
                self._add_hooks(work_tree / os.path.expanduser(value))

    def _add_hooks(self, folder: Path) -> None:
        self._add(folder)
        with contextlib.suppress(OSError):
            for hook in folder.iterdir():
                if hook.is_symlink():
                    self._add(hook)

    def _add(self, path: Path) -> None:
        if self._root in (real := Path(os.path.realpath(path))).parents:
            locked = [above for above in real.parents if self._root in above.parents and _is_locked(above)]
            self.protected.add(locked[-1] if locked else real)


def _is_locked(folder: Path) -> bool:
    """Whether its owner may not look inside. All of it is then protected, or a command could unlock it again."""
    try:
        return folder.stat().st_mode & 0o500 != 0o500
    except OSError:
        return False


def _folders_in(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        if file.is_file():  # opening a pipe would never return
            with file.open(encoding="utf-8-sig", errors="surrogateescape") as opened:
                return opened.read(2**20).replace("\0", "")
    return ""
