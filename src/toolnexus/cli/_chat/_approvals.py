"""Asks the person about a request: what is shown, what the answer means, and what `a` (always) has allowed."""

from collections.abc import Collection
from pathlib import Path

import attrs
import trio
from rich.text import Text

from ... import Answer, Request
from .._terminal import describe_request, options_of
from .._text import exact, one_line, to_json
from ._commands import family_of, only_reads
from ._diff import file_in, proposed_diff

KEYS = ("y", "a", "n")  # each of these is a whole answer to an approval
_YES, _ALWAYS, _NO = ("y", "yes"), ("a", "always"), ("", "n", "no")
_TEXTS = ("content", "old_string", "new_string", "file_version")


class Approvals:
    """`roots` has the folder of each built-in `bash`, `edit` and `write`, by the names of the agent and the tool.

    The agents in `always_asking` ask even before a command that only reads. `allowed` has what `a` has allowed: each
    rule, and that in words.
    """

    def __init__(self, roots: dict[tuple[str, str], Path], always_asking: Collection[str] = ()) -> None:
        self._roots, self._always_asking = roots, always_asking
        self.allowed: dict[str, str] = {}

    async def is_allowed(self, request: Request) -> bool:
        if request.kind != "approval":
            return False
        return self._rule(request)[0] in self.allowed or await self._only_reads(request)

    async def describe(self, request: Request) -> Text:
        """An edit's texts are left out, since its diff has them."""
        if _is_routine(request):
            request = attrs.evolve(request, prompt="")
        if not (diff := await self.diff(request)):
            return describe_request(request)
        args = {name: value for name, value in request.args.items() if name not in _TEXTS and value is not False}
        return Text("\n").join([describe_request(attrs.evolve(request, args=args)), diff])

    async def diff(self, request: Request) -> Text | None:
        if request.tool == "bash" or (root := self._root(request)) is None:
            return None
        lines = await trio.to_thread.run_sync(proposed_diff, root, request.tool, request.args, abandon_on_cancel=True)
        return Text("\n").join(Text.assemble(("  │ ", "yellow"), line) for line in lines)

    def question(self, request: Request) -> str:
        if request.kind == "approval":
            return f"Allow? [y/N, a for {self._rule(request)[1]}, or a reason] "
        return "Run it again? [y/N] " if request.kind == "unknown_outcome" else "Answer: "

    def answer(self, request: Request, typed: str) -> Answer:
        text = typed.strip()
        if request.kind == "unknown_outcome":
            return Answer(request.id, text.lower() in _YES)
        if request.tool == "ask" and not request.args and text.lower() in _NO and text not in options_of(request):
            return Answer(request.id, False)  # a workflow's code reads `ok`, where a model would read the word
        if request.kind != "approval":
            numbered = {str(number): each for number, each in enumerate(options_of(request), 1)}
            is_option = text in numbered.values()  # the options may be numbers themselves
            data = text if is_option else numbered.get(text.rstrip(".)"), text)
            return Answer(request.id, bool(text), data=data or None)
        if text.lower() in _ALWAYS:
            self.allowed.update([self._rule(request)])
        is_yes = text.lower() in (*_YES, *_ALWAYS)
        return Answer(request.id, is_yes, reason=None if is_yes or text.lower() in _NO else text)

    def _root(self, request: Request) -> Path | None:
        return self._roots.get((_agent(request), request.tool))

    async def _only_reads(self, request: Request) -> bool:
        if request.tool != "bash" or not _is_routine(request) or _agent(request) in self._always_asking:
            return False
        return (root := self._root(request)) is not None and await only_reads(request.args["command"], root)

    def _rule(self, request: Request) -> tuple[str, str]:
        """What `a` would allow, and that in words. A guardrail that asks something else is a rule of its own."""
        root, args = self._root(request), request.args
        asked = "" if _is_routine(request) else f"{request.tool} {request.prompt}"

        def rule(tool: str, covered: dict[str, object]) -> str:
            return to_json([asked, request.url, root, tool, sorted(covered.items())])

        if root and request.tool != "bash":
            path = file_in(root, args.get("path"))
            if path and ".git" not in map(str.lower, path.relative_to(root).parts):  # git runs what its files name
                return rule("edit", {}), "every edit and write"
        elif request.tool == "bash" and isinstance(command := args.get("command"), str):
            others = {name: value for name, value in args.items() if name not in ("command", "timeout_ms")}
            if root and (family := family_of(command)):
                return rule("bash", others | {"family": family}), f"every {_shown(family)}"
            return rule("bash", others | {"command": command}), f"just {_shown(command)}"
        return rule(request.tool, args), f"this {exact(request.tool)} from now on"


def _is_routine(request: Request) -> bool:
    """Whether the tool asks for every call, and nobody has more to say about this one."""
    return request.prompt == f"Run {request.tool}?"


def _agent(request: Request) -> str:
    """A request from a store of an older format has only its path."""
    return request.agent or request.path[-1].rpartition(".")[0]


def _shown(command: str) -> str:
    return f"`{exact(one_line(command, 40))}`"
