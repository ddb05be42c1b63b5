"""Matches the steps that a function asks for with those that its plan has recorded."""

import hashlib
from collections import Counter

from ..._journal._state import Plan, PlannedCall
from ..._values._errors import WorkflowChanged

_MAX_SHOWN = 300  # characters of an input


def digest(*parts: str) -> str:
    return hashlib.blake2b("\0".join(parts).encode(errors="backslashreplace"), digest_size=10).hexdigest()


class Replay:
    """One run of the function over a plan. `load` must be called for each of the plan's steps first."""

    def __init__(self, plan: Plan) -> None:
        self._results = plan.results
        self._recorded = len(plan.results)
        self._asked: Counter[str] = Counter()  # by digest
        self._unclaimed: dict[str, PlannedCall] = {}  # by key
        # Those of them that have begun, and so must not be done again under another input. By kind and name, then key.
        self._binding: dict[tuple[str, str], dict[str, PlannedCall]] = {}
        self.next = 0  # the place in `plan.results` of the result that is to be handed over next

    def load(self, step: PlannedCall) -> None:
        self._unclaimed[step.key] = step
        has_begun = step.started or step.approval.asked or step.children or step.due or step.result
        # The input of a step that failed may be what the user has put right. One that was cut may have done its work.
        is_void = step.given_up_after is not None or (step.is_to_be_retried and not step.was_cut)
        if has_begun and not is_void:
            self._binding.setdefault((step.kind, step.name), {})[step.key] = step

    @property
    def is_behind(self) -> bool:
        """Whether the function has yet to come to some step or result of the record."""
        return bool(self._binding) or self.next < self._recorded

    def key_for(self, content: str) -> str:
        """A step is known by a digest of what it is, and by its number among equal steps."""
        number = self._asked[content]
        self._asked[content] = number + 1
        return f"{content}.{number}" if number else content

    def claim(self, key: str) -> PlannedCall | None:
        step = self._unclaimed.pop(key, None)
        if step and (alike := self._binding.get((step.kind, step.name))):
            alike.pop(key, None)
            if not alike:
                del self._binding[step.kind, step.name]
        return step

    def left_over(self, kind: str, name: str) -> PlannedCall | None:
        """The earliest recorded step of this agent or tool that the function has not asked for."""
        return next(iter(self._binding.get((kind, name), {}).values()), None)

    def unclaimed(self) -> list[PlannedCall]:
        return list(self._unclaimed.values())

    def next_result(self) -> PlannedCall | None:
        """The step whose result comes next, past those that no longer have theirs or that nobody was given."""
        while self.next < len(self._results):
            step = self._results[self.next]
            if step.place == self.next and step.has_result:
                return step
            self.next += 1
        return None

    def is_claimed(self, step: PlannedCall) -> bool:
        return step.key not in self._unclaimed


def changed(workflow: str, arguments: str, old: PlannedCall) -> WorkflowChanged:
    """Show the two inputs from a little before where they first differ."""
    same = next((at for at, (a, b) in enumerate(zip(old.arguments, arguments, strict=False)) if a != b), None)
    start = max((min(len(old.arguments), len(arguments)) if same is None else same) - _MAX_SHOWN // 2, 0)
    was, now = (
        f"{'…' * bool(start)}{text[start : start + _MAX_SHOWN]}{'…' * (len(text) > start + _MAX_SHOWN)}"
        for text in (old.arguments, arguments)
    )
    where = " (for another item of a map)" if old.arguments == arguments else ""
    return WorkflowChanged(
        f"the workflow {workflow!r} asks for a new step of {old.name!r}, and no longer for one that it has recorded.\n"
        f"recorded: {was}\nnow:      {now}{where}\n"
        "The new step has not run. Put the old code back, or start a new run, with reuse= to keep the other steps. "
        "If the input has a time or a random value in it, get that from flow.now or flow.call"
    )
