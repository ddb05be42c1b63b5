"""Asks the person about a request: what is shown, what the answer means, and what `a` (always) has allowed."""

from collections.abc import Hashable
from pathlib import Path

import attrs
import trio
from rich.text import Text

from ... import Answer, Request
from .._terminal import describe_request, options_of
from .._text import exact, to_json
from ._diff import file_in, proposed_diff

_YES, _ALWAYS, _NO = ("y", "yes"), ("a", "always"), ("", "n", "no")
_TEXTS = ("content", "old_string", "new_string", "file_version")


class Approvals:
    """`roots` has the folder of each built-in `edit` and `write`, by the names of the agent and the tool."""

    def __init__(self, roots: dict[tuple[str, str], Path]) -> None:
        self._roots = roots
        self._allowed: set[Hashable] = set()

    def forget(self) -> None:
        self._allowed.clear()

    def is_allowed(self, request: Request) -> bool:
        return request.kind == "approval" and self._rule(request)[0] in self._allowed

    async def describe(self, request: Request) -> Text:
        """An edit's texts are left out, since its diff has them."""
        if request.prompt == f"Run {request.tool}?":  # which says nothing new
            request = attrs.evolve(request, prompt="")
        if not (diff := await self.diff(request)):
            return describe_request(request)
        args = {name: value for name, value in request.args.items() if name not in _TEXTS and value is not False}
        return Text("\n").join([describe_request(attrs.evolve(request, args=args)), diff])

    async def diff(self, request: Request) -> Text | None:
        if (root := self._root(request)) is None:
            return None
        lines = await trio.to_thread.run_sync(proposed_diff, root, request.tool, request.args, abandon_on_cancel=True)
        return Text("\n").join(Text.assemble(("  │ ", "yellow"), line) for line in lines)

    def question(self, request: Request) -> str:
        if request.kind == "approval":
            return f"Allow? [y/N, a for {self._rule(request)[1]}, or a reason] "
        return "Answer: "

    def answer(self, request: Request, typed: str) -> Answer:
        text = typed.strip()
        if request.kind != "approval":
            numbered = {str(number): each for number, each in enumerate(options_of(request), 1)}
            is_option = text in numbered.values()  # the options may be numbers themselves
            data = text if is_option else numbered.get(text.rstrip(".)"), text)
            return Answer(request.id, bool(text), data=data or None)
        if text.lower() in _ALWAYS:
            self._allowed.add(self._rule(request)[0])
        is_yes = text.lower() in (*_YES, *_ALWAYS)
        return Answer(request.id, is_yes, reason=None if is_yes or text.lower() in _NO else text)

    def _root(self, request: Request) -> Path | None:
        if request.tool == "bash":
            return None
        return self._roots.get((request.path[-1].rpartition(".")[0], request.tool))

    def _rule(self, request: Request) -> tuple[Hashable, str]:
        """What `a` would allow, and that in words. A guardrail that asks something else is a rule of its own."""
        asked, args = (request.tool, request.prompt, request.url), request.args
        if (root := self._root(request)) and (path := file_in(root, args.get("path"))):
            if ".git" not in map(str.lower, path.relative_to(root).parts):  # git runs what its hooks and config name
                return (*asked, root), f"every {exact(request.tool)}"
        elif request.tool == "bash" and "command" in args:
            args = {name: value for name, value in args.items() if name != "timeout_ms"}
            return (*asked, to_json(sorted(args.items()))), "this command from now on"
        return (*asked, to_json(sorted(args.items()))), "this call from now on"
