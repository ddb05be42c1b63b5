import time
from datetime import timedelta

import pytest

from toolnexus._conversations._mailbox import _attach, _delivery, _worker
from toolnexus._turn import _approval
from toolnexus.stores import open_store


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Replicas look often, and try again soon."""
    monkeypatch.setattr(_worker, "LOOK_EVERY", 0.03)
    monkeypatch.setattr(_worker, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(_delivery, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(_attach, "POLL_SECONDS", 0.02)


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def anywhere(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("new_postgres_url")()
    return str(tmp_path / "runs.db") if request.param == "sqlite" else None


@pytest.fixture
async def any_store(anywhere):
    """Each kind of store, and none."""
    if anywhere is None:
        yield None
        return
    async with open_store(anywhere) as store:
        yield store


@pytest.fixture
async def other(where):
    """The same store, as another replica has it."""
    async with open_store(where) as store:
        yield store


@pytest.fixture
async def db(tmp_path):
    async with open_store(str(tmp_path / "runs.db")) as store:
        yield store


@pytest.fixture
def skip_ahead(monkeypatch):
    """Moves the wall clock forward."""

    def skip(**delta):
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + timedelta(**delta).total_seconds())
        monkeypatch.setattr(_approval, "wall_clock", time.time)

    return skip
