"""Limits on each caller, so that one cannot take the server from the others."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterator

from ... import ToolnexusError

RATE_FACTOR = 10  # requests in a minute, for each one that may be open


class TooManyRequests(ToolnexusError):
    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RequestLimits:
    """A caller may have `most` requests open, and as many turns unfinished. The counts are this process's."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._open: Counter[str] = Counter()
        self._this_minute: Counter[str] = Counter()
        self._minute_ends = 0.0

    @contextlib.contextmanager
    def request(self, caller: str) -> Iterator[None]:
        if (now := time.monotonic()) >= self._minute_ends:
            self._this_minute, self._minute_ends = Counter(), now + 60
        if self._this_minute[caller] >= (rate := RATE_FACTOR * self._most):
            raise TooManyRequests(_over(f"{rate:,} requests a minute"), math.ceil(self._minute_ends - now))
        if self._open[caller] >= self._most:
            raise TooManyRequests(_over(f"{self._most:,} open requests"))
        self._this_minute[caller] += 1
        self._open[caller] += 1
        try:
            yield
        finally:
            self._open[caller] -= 1
            if not self._open[caller]:
                del self._open[caller]

    def check_room_for_turn(self, unfinished: int) -> None:
        """A turn can outlive its request, so turns are counted too."""
        if unfinished >= self._most:
            raise TooManyRequests(_over(f"{self._most:,} unfinished messages"))


def _over(limit: str) -> str:
    return f"a caller may have at most {limit}: try again later, or see max_requests, or --max-requests"
