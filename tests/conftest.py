import contextlib
import gc
import os
import shlex
import signal
import subprocess
import uuid

import pytest
from support.postgres_kit import server_url

from toolnexus.stores import open_store

# A shell's background job ignores these, and so would the programs that the tests start and then signal.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

gc.set_threshold(50_000)


def pytest_collection_finish():
    """The providers' SDKs and the tests make a large heap, which the garbage collector need not search again."""
    gc.freeze()


@pytest.fixture
def postgres_server(request):
    with server_url(alone="server_down" in request.fixturenames) as url:
        yield url


@pytest.fixture
def server_down(postgres_server):
    """A block during which the server has crashed."""
    command = shlex.split(os.environ.get("TOOLNEXUS_TEST_POSTGRES_CTL", ""))
    if not command:
        pytest.skip("needs a server that it may restart: set TOOLNEXUS_TEST_POSTGRES_CTL, as .ci/run does")

    @contextlib.contextmanager
    def down():
        subprocess.run([*command, "stop", "--mode", "immediate"], check=True)
        try:
            yield
        finally:
            subprocess.run([*command, "start"], check=True)

    return down


@pytest.fixture
def new_postgres_url(postgres_server):
    """Makes URLs, each of an empty schema."""
    import psycopg

    schemas = []

    def new():
        schemas.append(f"test_{uuid.uuid4().hex}")
        with psycopg.connect(postgres_server, autocommit=True) as db:
            db.execute(f"CREATE SCHEMA {schemas[-1]}")
        separator = "&" if "?" in postgres_server else "?"
        return f"{postgres_server}{separator}application_name={schemas[-1]}&options=-csearch_path%3D{schemas[-1]}"

    yield new
    with psycopg.connect(postgres_server, autocommit=True) as db:
        for schema in schemas:
            db.execute(f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture(params=["sqlite", "postgres"])
def where(request, tmp_path):
    """The path or URL of a store that does not exist yet."""
    if request.param == "sqlite":
        return str(tmp_path / "runs.db")
    return request.getfixturevalue("new_postgres_url")()


@pytest.fixture
async def store(where):
    async with open_store(where) as store:
        yield store
