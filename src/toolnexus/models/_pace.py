"""The shared answer to 429: everybody pauses, then comes back one at a time, faster with each success.

As in TCP, the rate climbs quickly until the endpoint refuses again, is halved, and then climbs slowly. A refusal
opens a new round. Refusals of requests sent in an earlier round say nothing about the new rate, and only
lengthen the pause.
"""

import bisect
import itertools
import math

import trio

# Requests a second.
_FIRST_RATE = 10.0
_LEAST_RATE = 0.2
_FREE_RATE = 500.0


class Pace:
    """The line in front of one endpoint. It has no task: whoever is first in line does the sleeping."""

    def __init__(self) -> None:
        self.round = 0
        self._rate = math.inf
        self._probing = False  # no paced request has been refused yet
        self._sent = 0  # in this round
        self._barren = 0  # rounds in a row that admitted nobody
        self._next = -math.inf
        self._line: list[tuple[int, int, trio.lowlevel.ParkingLot]] = []
        self._arrivals = itertools.count()

    @property
    def crowded(self) -> bool:
        return bool(self._line)

    async def wait(self, failures: int) -> None:
        """Wait for a turn, with no checkpoint while all is well. Those with the fewest tries left go first."""
        if self._line or trio.current_time() < self._next:
            place = (-failures, next(self._arrivals), trio.lowlevel.ParkingLot())
            bisect.insort(self._line, place)
            try:
                while self._line[0] is not place or trio.current_time() < self._next:
                    await (trio.sleep_until(self._next) if self._line[0] is place else place[2].park())
            finally:
                del self._line[bisect.bisect_left(self._line, place)]
                if self._line:
                    self._line[0][2].unpark()
        self._sent += 1
        self._next = trio.current_time() + (0 if self._sent < self._together else 1 / self._rate)

    @property
    def _together(self) -> int:
        """How many open a round. An endpoint that admits nobody must not take the line's retries one at a time."""
        return 1 << min(max(0, self._barren - 2), 16)

    def admitted(self, sent_in: int) -> None:
        self._barren = 0
        if sent_in == self.round:
            self._rate += 1 if self._probing else min(0.2, self._rate / 20)
            if self._rate > _FREE_RATE:
                self._rate = math.inf

    def refused(self, sent_in: int, pause: float) -> bool:
        """Stop everybody for `pause` and return true, unless those who open this round are still setting off."""
        if self._line and 0 < self._sent < self._together:
            return False
        if sent_in == self.round:
            if self._rate == math.inf:
                self._rate, self._probing = _FIRST_RATE, True
            elif self._sent > self._together:
                self._rate, self._probing, self._barren = max(_LEAST_RATE, self._rate / 2), False, 0
            else:  # refused from the start, so the rate is not to blame
                self._barren += 1
            self.round, self._sent, self._next = self.round + 1, 0, -math.inf
        self._next = max(self._next, trio.current_time() + pause)
        return True
