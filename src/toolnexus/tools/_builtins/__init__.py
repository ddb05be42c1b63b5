"""The built-in tools."""

import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from ..._values._errors import ConfigError, refuse_unknown
from .._define import FunctionTool
from .._tool import Tool
from ._fetch import Fetcher
from ._files import Files, Watch
from ._question import question
from ._search import Search
from ._shell import SandboxedShell, Shell
from ._versions import PINNED, VersionedArguments

_CHANGING = ("bash", "write", "edit")
_ASKING = (*_CHANGING, "webfetch")  # a URL can carry data out


class BuiltinTool(FunctionTool):
    """A built-in tool. `root` is the real path of the folder that it works in, and `sandbox` is that option."""

    def __init__(self, root: Path, name: str, fn: Callable[..., Any], *, approval: bool, sandbox: bool) -> None:
        super().__init__(fn, source="builtin", name=name, approval=approval, idempotent=name not in _CHANGING)
        self.root, self.sandbox = root, sandbox
        if name in ("write", "edit"):
            del self.input_schema["properties"][PINNED]
            self._arguments = VersionedArguments(root, self._arguments)


def builtin_tools(
    root: str | os.PathLike[str],
    names: Collection[str] | None = None,
    approval: Collection[str] = _ASKING,
    *,
    allow_private: bool | Collection[str] = False,
    sandbox: bool = False,
    gitignore: bool = True,
    watch: Watch | None = None,
) -> list[Tool]:
    """Return the built-in tools: `bash`, `read`, `write`, `edit`, `glob`, `grep`, `webfetch` and `question`.

    `names` selects some of them. The file tools cannot leave `root`. `bash` starts in `root` but can leave it, unless
    `sandbox` is set. In the sandbox, `bash` runs under bubblewrap, has no network, and can write only to `root`. Raises
    `ConfigError` if bubblewrap cannot run.

    `approval` names the tools that need a person's approval: by default `write`, `edit`, `webfetch`, and `bash` unless
    it is sandboxed. Reading a file of secrets, and leaving the sandbox, always need it. With `gitignore`, `glob` and
    `grep` skip what git ignores. `webfetch` refuses private and loopback addresses, unless `allow_private` is true or
    lists the host. `write` and `edit` change a file inside `with watch(path):`, in a thread, one file at a time.

    `write` and `edit` keep a file's mode and, if the system allows, its owner and extended attributes. They refuse a
    change that would corrupt a file that is not UTF-8. `bash` sets `EDITOR`, `PAGER`, `GIT_ASKPASS` and the like so
    that nothing waits for a person, and reports its output up to 20 times a second.
    """
    folder = Path(root).expanduser().resolve()
    if not folder.is_dir():
        raise ConfigError(f"root {str(root)!r} is not a folder")
    if names is not None:
        _check_list("names", names)
    if not isinstance(allow_private, bool):
        _check_list("allow_private", allow_private)
    for option, value in ("sandbox", sandbox), ("gitignore", gitignore):
        if not isinstance(value, bool):
            raise ConfigError(f"{option} is True or False, not {value!r}")
    if watch is not None and not callable(watch):
        raise ConfigError(f"watch is a function that gives a context manager, not {watch!r}")
    if sandbox and approval is _ASKING:  # the default, and not a list of the caller's that has the same names
        approval = [name for name in _ASKING if name != "bash"]
    _check_list("approval", approval)
    names = None if names is None else list(names)
    is_confined = sandbox and (names is None or "bash" in names)
    files, search = Files(folder, protect_git=sandbox, watch=watch), Search(folder, gitignore)
    functions: dict[str, Callable[..., Any]] = {
        "bash": SandboxedShell(folder).bash if is_confined else Shell(folder).bash,
        "read": files.read,
        "write": files.write,
        "edit": files.edit,
        "glob": search.glob,
        "grep": search.grep,
        "webfetch": Fetcher(allow_private).webfetch,
        "question": question,
    }
    chosen, gated = list(dict.fromkeys(functions if names is None else names)), list(approval)
    refuse_unknown("built-in tool", chosen + gated, functions)
    return [BuiltinTool(folder, name, functions[name], approval=name in gated, sandbox=sandbox) for name in chosen]


def _check_list(option: str, value: object) -> None:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise ConfigError(f"{option} takes a list of names, not {value!r}")
