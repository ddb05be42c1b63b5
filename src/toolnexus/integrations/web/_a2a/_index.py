"""The latest tasks that this process has seen, sorted so that a page of `ListTasks` costs the same among any number.

A SQL store lists tasks itself, for every replica. So pages come from here only with no store, or one of the host's own.
"""

import bisect
import itertools
import time
from collections import OrderedDict
from collections.abc import Iterator

import attrs

from ._task import FINAL, Task, TaskId
from ._types import ListParams

MAX_TASKS = 10_000

Filter = tuple[str, str | None, str | None]  # a caller, a context and a state. `None` stands for any


@attrs.define(eq=False)
class Seen:
    caller: str
    id: TaskId
    state: str = ""
    number: int = 0  # tasks that changed later have higher ones
    changed_at: float = 0  # when it came to be in that state, or when this process learned so
    end: Task | None = None  # for when its conversation has no record of it, or is closed
    is_withdrawn: bool = False  # the store learns that only after the turns that are ahead of it
    answered_by: set[str] = attrs.Factory(set)  # the messages that brought answers, if no store can be read

    def filters(self) -> Iterator[Filter]:
        return itertools.product([self.caller], [None, self.id.context], [None, self.state])


class TaskIndex:
    def __init__(self) -> None:
        self._all: OrderedDict[tuple[str, TaskId], Seen] = OrderedDict()
        self._matching: dict[Filter, list[Seen]] = {}  # by number
        self._unfinished: dict[str, OrderedDict[TaskId, None]] = {}  # by caller, the longest unchecked first
        self._numbers = itertools.count(1)
        self._latest = 0.0

    def get(self, caller: str, id: TaskId) -> Seen | None:
        return self._all.get((caller, id))

    def note(self, caller: str, id: TaskId, state: str) -> Seen:
        """A task has this state. If that is news, it becomes the latest."""
        seen = self.get(caller, id) or Seen(caller, id)
        if seen.state == state:
            return seen
        self.forget(caller, id)
        self._latest = max(self._latest, round(time.time(), 6))  # as a client is told, and never going back
        seen.state, seen.number, seen.changed_at = state, next(self._numbers), self._latest
        self._all[caller, id] = seen
        for each in seen.filters():
            self._matching.setdefault(each, []).append(seen)
        if state not in FINAL:
            self._unfinished.setdefault(caller, OrderedDict())[id] = None
        if len(self._all) > MAX_TASKS:
            self.forget(*next(iter(self._all)))
        return seen

    def forget(self, caller: str, id: TaskId) -> None:
        if (seen := self._all.pop((caller, id), None)) is None:
            return
        for each in seen.filters():
            matching = self._matching[each]
            del matching[bisect.bisect_left(matching, seen.number, key=lambda other: other.number)]
            if not matching:
                del self._matching[each]
        if seen.state not in FINAL:
            del self._unfinished[caller][id]
            if not self._unfinished[caller]:
                del self._unfinished[caller]

    def next_to_check(self, caller: str, most: int) -> list[TaskId]:
        """Unfinished tasks, each in its turn. Another protocol, another replica or time may have moved them on."""
        unfinished = self._unfinished.get(caller, OrderedDict())
        for id in (ids := list(itertools.islice(unfinished, most))):
            unfinished.move_to_end(id)
        return ids

    def page(self, caller: str, params: ListParams) -> tuple[list[TaskId], int | None, int]:
        """The tasks, the latest to change first; the token of the next page; and how many there are in all."""
        matching = self._matching.get((caller, params.context_id or None, params.state), [])
        first, end = 0, len(matching)
        if since := params.status_timestamp_after:
            first = bisect.bisect_left(matching, since.timestamp(), key=lambda seen: seen.changed_at)
        if params.page_token:
            end = bisect.bisect_left(matching, int(params.page_token), key=lambda seen: seen.number)
        start = max(first, end - params.page_size)
        after = matching[start].number if first < start < end else None
        return [seen.id for seen in reversed(matching[start:end])], after, len(matching) - first
