"""The tools that come with toolnexus."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

from .._base._callbacks import on_trio
from .._base._context import ToolContext
from .._base._errors import ConfigError, refuse_unknown
from .._base._results import ToolResult, pending
from ._define import FunctionTool
from ._tool import Tool

_CHANGING = ("bash", "write", "edit")


@on_trio
async def _question(
    ctx: ToolContext, question: str, options: Annotated[list[str] | None, "Answers to choose from."] = None
) -> Any:
    """Ask the person a question, and wait for the answer."""
    if ctx.answer is None:
        return pending(kind="question", prompt=question, data={"options": options} if options else None)
    if not ctx.answer.ok:
        return ToolResult(f"not answered: {ctx.answer.reason or 'declined'}", True)
    return "The person agreed, and said no more." if ctx.answer.data is None else ctx.answer.data


def builtin_tools(
    root: str | os.PathLike[str],
    names: Collection[str] | None = None,
    approval: Collection[str] = _CHANGING,
    *,
    allow_private: bool | Collection[str] = False,
) -> list[Tool]:
    """`bash`, `read`, `write`, `edit`, `glob`, `grep`, `webfetch` and `question`, or those in `names`.

    The file tools stay inside `root`. `bash` only starts there: it is no sandbox. An agent asks before it calls a
    tool in `approval`. `webfetch` refuses private and loopback addresses, unless `allow_private` is true or lists
    the host.
    """
    from ._builtin._fetch import Fetcher
    from ._builtin._files import Files
    from ._builtin._search import Search
    from ._builtin._shell import Shell

    folder = Path(root).expanduser().resolve()
    if not folder.is_dir():
        raise ConfigError(f"root {str(root)!r} is not a folder")
    for option, value in (("names", names), ("approval", approval), ("allow_private", allow_private)):
        if isinstance(value, str):
            raise ConfigError(f"{option} takes a list: write [{value!r}]")
    files, search = Files(folder), Search(folder)
    functions: dict[str, Callable[..., Any]] = {
        "bash": Shell(folder).bash,
        "read": files.read,
        "write": files.write,
        "edit": files.edit,
        "glob": search.glob,
        "grep": search.grep,
        "webfetch": Fetcher(allow_private).webfetch,
        "question": _question,
    }
    chosen, gated = list(dict.fromkeys(functions if names is None else names)), list(approval)
    refuse_unknown("built-in tool", chosen + gated, functions)
    return [
        FunctionTool(
            functions[name], source="builtin", name=name, approval=name in gated, idempotent=name not in _CHANGING
        )
        for name in chosen
    ]
