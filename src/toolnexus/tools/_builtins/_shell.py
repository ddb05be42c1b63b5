"""Running a command."""

import codecs
import math
import subprocess
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import trio

from ..._journal._records import UNKNOWN
from ..._util._callbacks import on_trio
from ..._util._tasks import ki_protected, plain_nursery
from ..._values._results import ToolResult, pending
from ..._values._tool_context import ToolContext
from .._process import Capture, end_session, open_session
from .._secrets import environment_without_secrets
from .._tool import CutOff
from ._sandbox import Sandbox

# Nobody is at the keyboard. The session has no terminal and no input, which fails most prompts at once, but an editor
# or a password dialog may open a window of its own. An editor that changes nothing accepts a message that is there
# already, as in `git rebase --continue`, and makes `git commit` stop at an empty one.
_EDITORS = "EDITOR VISUAL GIT_EDITOR GIT_SEQUENCE_EDITOR GH_EDITOR HGEDITOR JJ_EDITOR SVN_EDITOR KUBE_EDITOR"
_PAGERS = "PAGER GIT_PAGER GH_PAGER MANPAGER AWS_PAGER BAT_PAGER PSQL_PAGER SYSTEMD_PAGER"
_UNATTENDED = {
    **dict.fromkeys(_EDITORS.split(), "true"),
    **dict.fromkeys(_PAGERS.split(), "cat"),
    **dict.fromkeys(("SSH_ASKPASS", "SUDO_ASKPASS"), "false"),
    "GIT_ASKPASS": "",  # also overrides core.askPass
    "GIT_TERMINAL_PROMPT": "0",
    "SSH_ASKPASS_REQUIRE": "never",
    "GCM_INTERACTIVE": "never",
    "GH_PROMPT_DISABLED": "1",
    "GPG_TTY": "",  # or gpg asks for a passphrase on the host's terminal
    "PIP_NO_INPUT": "1",
    "DEBIAN_FRONTEND": "noninteractive",
    "TERM": "dumb",
}
_KEPT_BYTES = 15_000  # of the start of the output, and as many of its end
_PROGRESS_SECONDS = 0.05


Timeout = Annotated[int, msgspec.Meta(ge=1, le=3_600_000)]
Start = Callable[..., AbstractAsyncContextManager[trio.Process]]

_unconfined: Start = partial(open_session, stdin=subprocess.DEVNULL)


@ki_protected
class Shell:
    def __init__(self, root: Path) -> None:
        self._root = root

    @on_trio
    async def bash(self, ctx: ToolContext, command: str, timeout_ms: Timeout = 120_000) -> ToolResult:
        """Run a command in a new shell in the working folder. It has no input, and background jobs end with it."""
        return await _run(_unconfined, self._root, ctx, command, timeout_ms)


@ki_protected
class SandboxedShell:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._sandbox = Sandbox(root)

    @on_trio
    async def bash(
        self,
        ctx: ToolContext,
        command: str,
        timeout_ms: Timeout = 120_000,
        outside_sandbox: Annotated[bool, "Ask the person to let this command run outside the sandbox."] = False,
    ) -> ToolResult:
        """Run a command in a new shell in the working folder. It has no input, and background jobs end with it.

        It runs in a sandbox with no network, where files of credentials such as .env look empty. It can write only to
        the working folder, but not to .git, and to a /tmp that is empty again for each command. For a command that
        needs more, such as git commit, set outside_sandbox.
        """
        if outside_sandbox and not (ctx.answer and ctx.answer.ok):
            return pending(prompt="Run this command outside the sandbox?")
        start = _unconfined if outside_sandbox else self._sandbox.open_session
        return await _run(start, self._root, ctx, command, timeout_ms)


@ki_protected
async def _run(start: Start, root: Path, ctx: ToolContext, command: str, timeout_ms: int) -> ToolResult:
    output, code = _Output(ctx), None
    env = environment_without_secrets() | _UNATTENDED
    try:
        async with (
            start(["bash", "-c", command], cwd=root, env=env, stderr=subprocess.STDOUT) as process,
            plain_nursery() as nursery,
        ):
            nursery.start_soon(output.read, process.stdout)
            with trio.move_on_after(timeout_ms / 1000):
                code = await process.wait()
            await end_session(process)
            nursery.cancel_scope.relative_deadline = 1  # a daemon that left the session may hold the pipe open
    except trio.Cancelled:
        if not (so_far := str(output.whole)):
            raise
        return CutOff(f"{UNKNOWN.output}. It was stopped. Its output so far:\n{so_far}", True, {"exit_code": code})
    note = "" if code == 0 else f"\n[timed out after {timeout_ms} ms]" if code is None else f"\n[exit code {code}]"
    return ToolResult(f"{output.whole}{note}", code != 0, {"exit_code": code})


@ki_protected
class _Output:
    """Keeps a command's output, and reports it as progress at a rate that no flood of output can raise."""

    def __init__(self, ctx: ToolContext) -> None:
        self.whole = Capture(head=_KEPT_BYTES, tail=_KEPT_BYTES)
        self._unreported = Capture(head=_KEPT_BYTES, tail=_KEPT_BYTES)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a read may end inside a character
        self._ctx = ctx

    async def read(self, stream: trio.abc.ReceiveStream | None) -> None:
        assert stream is not None
        due = math.inf  # when to report what has come
        try:
            while True:
                with trio.move_on_at(due):
                    if not (chunk := await stream.receive_some()):
                        return
                    self.whole.add(chunk)
                    self._unreported.add(chunk)
                    due = min(due, trio.current_time() + _PROGRESS_SECONDS)
                if trio.current_time() >= due:
                    due = math.inf
                    self._report(final=False)
        finally:
            self._report(final=True)

    def _report(self, *, final: bool) -> None:
        data, self._unreported = bytes(self._unreported), Capture(head=_KEPT_BYTES, tail=_KEPT_BYTES)
        if text := self._decoder.decode(data, final):
            self._ctx.progress(text)
