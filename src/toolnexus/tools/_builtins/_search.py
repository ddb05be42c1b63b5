"""Finding files and text. Each search is a process, since nothing else can stop a runaway regular expression."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import trio

from ..._util._callbacks import on_trio
from ..._util._tasks import ki_protected
from ..._values._errors import ToolnexusError
from ..._values._results import ToolResult
from .._process import Capture, open_session
from ._paths import inside
from ._secret_files import has_secret_name

SECONDS = 20

_WORKER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("_search_worker.py")))

Place = Annotated[str, "Where to look, relative to the working folder."]


@ki_protected
class Search:
    def __init__(self, root: Path, gitignore: bool) -> None:
        self._root = root
        self._gitignore = gitignore

    @on_trio
    async def glob(self, pattern: Annotated[str, "Such as src/**/*.{py,md}"], path: Place = ".") -> ToolResult:
        """List files by name. What git ignores, and folders such as node_modules, are left out unless named."""
        return await self._search(path, pattern)

    @on_trio
    async def grep(
        self,
        pattern: Annotated[str, "A Python regular expression."],
        path: Place = ".",
        glob: Annotated[str, "Only these files, such as *.py"] = "*",
        ignore_case: bool = False,
    ) -> ToolResult:
        """Find lines in text files, as file:line:text. What git ignores is left out unless named."""
        return await self._search(path, glob if "/" in glob else f"**/{glob}", regex=pattern, ignore_case=ignore_case)

    async def _search(self, path: str, glob: str, **job: Any) -> ToolResult:
        # The pattern's fixed folders become the start of the walk, and so are checked as any path is.
        *folders, last = glob.split("/")
        fixed = next((i for i, folder in enumerate(folders) if set(folder) & set("*?[{")), len(folders))
        start = inside(self._root, os.path.join(path, "".join(f"{folder}/" for folder in folders[:fixed])))
        if not inside(self._root, path).exists():
            raise ToolnexusError(f"{path!r} does not exist")
        if start.is_file() and has_secret_name(os.path.abspath(self._root / path)):  # `start` has lost a link's name
            raise ToolnexusError(f"{path!r} may hold secrets, so it is not searched; `read` asks before it opens it")
        if fixed and not start.is_dir():
            return ToolResult("no matches")
        job.update(root=str(self._root), start=str(start), glob="/".join([*folders[fixed:], last]), seconds=SECONDS)
        if self._gitignore:
            import pathspec

            job["pathspec_folder"] = str(Path(pathspec.__file__).parents[1])
        found = Capture(head=100_000, tail=1000)
        with trio.move_on_after(SECONDS):
            async with open_session(_WORKER, stdin=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
                assert process.stdin is not None
                await process.stdin.send_all(json.dumps(job).encode() + b"\n")
                await found.read(process.stdout)
                failed = await process.wait() != 0
            return ToolResult(str(found).removesuffix("\n") or "no matches", failed)
        return ToolResult(f"{found}[timed out after {SECONDS} s: use a simpler pattern or a narrower path]", True)
