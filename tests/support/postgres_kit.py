"""The PostgreSQL server that the tests share, also when they run in several processes."""

import contextlib
import fcntl
import hashlib
import os
import tempfile
from pathlib import Path

import pytest


@contextlib.contextmanager
def server_url(*, alone=False):
    """Use the server. A test that restarts it needs it `alone`: it waits for the others, and they wait for it."""
    url = os.environ.get("TOOLNEXUS_TEST_POSTGRES")
    if not url:
        pytest.skip("needs a PostgreSQL server: set TOOLNEXUS_TEST_POSTGRES to its URL, as .ci/run does")
    stem = Path(tempfile.gettempdir(), f"toolnexus-test-{os.getuid()}-{hashlib.sha256(url.encode()).hexdigest()[:12]}")
    with open(f"{stem}.lock", "a") as lock:
        with open(f"{stem}.queue", "a") as queue:  # or a stream of other tests could keep it waiting
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        try:
            yield url
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if the test has forked
