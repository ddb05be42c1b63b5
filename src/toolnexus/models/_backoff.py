"""How long to wait before a request is made again."""

import random

from ._failure import Failure
from ._llm import LLM

MAX_RETRY_AFTER = 120.0
MAX_BACKOFF = 30.0
_jitter = random.SystemRandom()  # leaves the host's seeded sequence alone


def retry_delay(failure: Failure, failures: int, llm: LLM) -> float:
    """The seconds before another attempt. Raises `failure` if no wait would help."""
    if not failure.retry:
        raise failure
    backoff = min(llm.retry_base_ms / 1000 * 2.0 ** min(failures, 32), MAX_BACKOFF)
    delay = failure.wait or backoff * _jitter.uniform(0.75, 1.25)
    if delay > MAX_RETRY_AFTER:
        failure.args = (f"{failure} (it asks for a wait of {delay:.0f} s, which is too long to retry)",)
        raise failure
    return delay
