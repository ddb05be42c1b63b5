"""The timeline's bars, and its clock, which leaves out the time in which nothing ran."""

import bisect
from collections.abc import Callable

import attrs

from ...stores import RunView

Clock = Callable[[float], float]


@attrs.define
class Bar:
    """A turn, or a tool call if `tool` is set. It has no `end` while it runs."""

    start: float
    tool: str | None = None
    end: float | None = None
    status: str = "running"


def working_time(run: RunView, last: float) -> Clock:
    """A function from a time of day to the seconds for which any turn had run by then."""
    starts: list[float] = []
    ends: list[float] = []
    before = [0.0]
    for start, end in sorted((span.start, span.end or last) for handle in run.handles for span in handle.spans):
        if ends and start <= ends[-1]:
            ends[-1] = max(ends[-1], end)
        else:
            before.append(before[-1] + (ends[-1] - starts[-1] if ends else 0))
            starts.append(start)
            ends.append(max(start, end))

    def clock(at: float) -> float:
        place = bisect.bisect_right(starts, at) - 1
        return before[place + 1] + min(at, ends[place]) - starts[place] if place >= 0 else 0.0

    return clock
