"""An item of a job in the store, and which of its tries has its result.

An item is a run. Its first handle only holds the prompt. A worker gives that prompt to `AgentRuntime.map`, so retries
and recipes work as in a local job, and each try is a child of that map's handle.

Format 2 had no map: its tries are the run's top handles. They have no recipe, and count for any that has their soul.
"""

import attrs

from ...agents import AgentDef
from ...stores import RunView, StoredHandle
from ._runs import fits


@attrs.frozen
class Tries:
    """The tries under one recipe, oldest first. The last has the result."""

    handles: list[StoredHandle]
    stale: bool = False

    @property
    def last(self) -> StoredHandle:
        return self.handles[-1]

    def is_settled(self) -> bool:
        """Whether a worker would have nothing to do: there is an answer, or a request waits for one."""
        return self.last.state == "suspended" or _is_answer(self.last)

    def was_reached(self) -> bool:
        """False if a spent cap has stopped the item before its first model call."""
        has_spent = any(each.total_tokens or each.estimated_tokens for each in self.handles)
        return has_spent or self.last.state == "suspended" or bool(self.last.status and self.last.limit != "allowance")


def all_tries(view: RunView) -> list[StoredHandle]:
    tops = view.root.children
    unmapped = [top for top in tops if top.kind != "map" and (top.turns or top.state != "closed")]
    return unmapped + [item for top in tops if top.kind == "map" for item in top.children]


def tries_under(view: RunView, recipe: str | None, definition: AgentDef, *, keep_stale: bool) -> Tries | None:
    """`None` if the item has not been tried under this recipe."""
    tries = all_tries(view)
    own = [each for each in tries if (each.recipe == recipe if each.recipe else _has_soul(each, definition))]
    if keep_stale and not any(map(_is_answer, own)):
        for answer in reversed(tries):
            if _is_answer(answer):
                return Tries([answer], stale=True)
    return Tries(own) if own and fits(own[-1], definition) else None


def _is_answer(handle: StoredHandle) -> bool:
    return handle.status == "done" and handle.state == "closed"


def _has_soul(handle: StoredHandle, definition: AgentDef) -> bool:
    soul = next((message["content"] for message in handle.history[:1] if message["role"] == "system"), "")
    return bool(soul == (definition.soul or ""))
