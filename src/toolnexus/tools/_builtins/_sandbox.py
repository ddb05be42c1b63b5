"""Running a command under bubblewrap: it sees the disk less the user's credentials, and can change only one folder."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import trio

from ..._util._tasks import protected_context
from ..._values._errors import ConfigError
from .._process import open_session
from .._secrets import mask_by_look
from ._git_files import GitFiles
from ._hidden_files import hidden_paths

_HOW_TO_INSTALL = (
    "The sandbox needs Linux and bubblewrap: `apt install bubblewrap`, `dnf install bubblewrap` or "
    "`conda install -c conda-forge bubblewrap`. User namespaces must be allowed, which Docker and Ubuntu's AppArmor "
    "rules may prevent"
)
# Sockets of the host's services are kept here, and a read-only mount does not stop a connection to one.
_HIDDEN = (Path("/tmp"), Path("/run"))

# Kills the sandbox when its input, a pipe from the host, is closed: so also when the host is killed outright.
# bubblewrap's --die-with-parent will not do. It follows the thread that started it, and trio's threads soon exit.
_DIE_WITH_HOST = ("/bin/sh", "-c", 'exec 3<&0; (read _ <&3; kill -9 0) & exec "$@" </dev/null 3<&-', "sandbox")


class Sandbox:
    """Runs commands under bubblewrap. The constructor runs a trial command, and raises `ConfigError` if that fails."""

    def __init__(self, root: Path) -> None:
        if root == root.parent:
            raise ConfigError("a sandbox whose folder is / would protect nothing: choose another root")
        self._root = root
        # A command could have put a `bwrap` of its own in the folder.
        outside = (folder for folder in _search_path() if not Path(os.path.realpath(folder)).is_relative_to(root))
        if not (bwrap := shutil.which("bwrap", path=os.pathsep.join(map(str, outside)))):
            raise ConfigError(f"bwrap is not on the PATH, outside the working folder. {_HOW_TO_INSTALL}")
        self._bwrap = os.path.realpath(bwrap)
        try:
            trial = self._command(["/bin/sh", "-c", ":"], {})
            subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=20)
        except (OSError, subprocess.SubprocessError) as error:
            said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
            cause = said or (error.strerror if isinstance(error, OSError) else "a trial command failed")
            raise ConfigError(f"{bwrap} cannot run ({cause}). {_HOW_TO_INSTALL}") from None

    @protected_context
    async def open_session(
        self, command: Sequence[str], *, env: dict[str, str], **options: Any
    ) -> AsyncIterator[trio.Process]:
        """As `_process.open_session`, for a command in the sandbox. It has no input."""
        with tempfile.TemporaryDirectory(prefix="toolnexus-sandbox-") as stand_ins:
            read_only = await trio.to_thread.run_sync(self._read_only, Path(stand_ins))
            whole = [*_DIE_WITH_HOST, *self._command(command, read_only)]
            async with open_session(whole, stdin=subprocess.PIPE, env=env | {"TMPDIR": "/tmp"}, **options) as process:
                yield process

    def _read_only(self, stand_ins: Path) -> dict[Path, Path]:
        """The paths to mount over, each with what the command sees there: itself, or a stand-in with no secret."""
        git = GitFiles(self._root)
        mounts = {path: path for path in git.protected if os.path.lexists(path)}
        for number, config in enumerate(filter(os.path.isfile, git.configs)):  # a remote's URL may hold a token
            with contextlib.suppress(OSError):
                text = config.read_text("latin-1")
                if (masked := mask_by_look(text)) != text:
                    mounts[config] = stand_ins / str(number)
                    mounts[config].write_text(masked, "latin-1")
        (stand_ins / "file").touch()
        (stand_ins / "folder").mkdir()
        hidden = hidden_paths(self._root)
        mounts = {path: shown for path, shown in mounts.items() if hidden.isdisjoint(path.parents)}
        return mounts | {path: stand_ins / ("folder" if path.is_dir() else "file") for path in hidden}

    def _command(self, command: Sequence[str], read_only: dict[Path, Path]) -> list[str]:
        """Build the bubblewrap command line. Later mounts cover earlier mounts.

        There is no --new-session: the session is new already, and has no terminal. So the first process of the
        sandbox stays in it, and once `end_session` has seen that one die, the kernel has ended all the others.
        """
        root, hidden = self._root, [folder for folder in _HIDDEN if folder.is_dir()]
        # A write beside a root that is in /tmp must fail as it does elsewhere, and not seem to succeed.
        beside = [above for above in root.parents if above.parent in hidden]
        line: list[str | Path] = [self._bwrap, "--unshare-all", "--cap-drop", "ALL"]
        line += ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
        for folder in hidden + beside:
            line += ["--tmpfs", folder]
        for folder in _search_path():  # programs stay usable, with the libraries beside their `bin`
            prefix = folder.parent if folder.name == "bin" and folder.parent not in hidden else folder
            if any(above in hidden for above in prefix.parents) and not prefix.is_relative_to(root):
                line += ["--ro-bind-try", prefix, prefix]
        line += ["--bind", root, root]
        # A folder that is a mount point cannot be renamed, to take what it holds out of the next command's search.
        pinned = {above for path in read_only for above in path.parents if root in above.parents}
        for path in sorted(pinned | read_only.keys()):
            if path in read_only:
                line += ["--ro-bind", read_only[path], path]
            elif read_only.keys().isdisjoint(path.parents):
                line += ["--bind", path, path]
        for folder in hidden + beside:
            if folder not in (Path("/tmp"), root):
                line += ["--remount-ro", folder]
        return [*map(str, line), "--chdir", str(root), "--", *command]


def _search_path() -> list[Path]:
    return [Path(folder) for folder in os.get_exec_path() if os.path.isabs(folder)]
