"""The output limit that a budget sets for a call, at an endpoint that may find it too high.

Nothing tells a model's maximum beforehand. A limit that is refused is above it, and so the request is safely made
without one. Limits that high are then left out for that model, so that it refuses only once.
"""

import math
import re
from collections.abc import Hashable

from ._failure import Failure
from ._shared import Clock, process_registry

_ABOUT_THE_LIMIT = re.compile(r"max(imum)?.{0,12}tokens|(output|completion).tokens|tokens per min", re.IGNORECASE)


class Ceiling:
    """The lowest limit that one model at one endpoint has refused."""

    def __init__(self, _: Clock) -> None:
        self.refused: float = math.inf


class OutputLimit:
    """For the attempts of one model call at one endpoint."""

    def __init__(self, place: Hashable) -> None:
        self._place = place
        self._refused = math.inf
        self.sent = 0  # with the latest attempt, or 0

    def choose(self, reserved: int) -> None:
        known = process_registry().find(Ceiling, self._place) if reserved else None
        self.sent = reserved if reserved < min(self._refused, known.refused if known else math.inf) else 0

    def was_refused(self, failure: Failure) -> bool:
        """Whether to ask again without it. Some servers count it towards the length of the context."""
        if not (self.sent and failure.status in (400, 413, 422, 429)):
            return False
        if failure.too_long or (failure.status != 429 and _ABOUT_THE_LIMIT.search(failure.said)):
            self._refused = self.sent
        return self._refused == self.sent

    def accepted(self) -> None:
        """Only an answer shows that the limit was at fault, and not the prompt."""
        if self._refused < math.inf:
            known = process_registry().get(Ceiling, self._place)
            known.refused = min(known.refused, self._refused)
