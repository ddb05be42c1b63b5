import contextlib

import pytest
import trio
from support.web_kit import PATIENCE, Client, Model, by_token, clerk, in_fastapi, on_hypercorn

from toolnexus.integrations.web import create_app
from toolnexus.stores import SqliteStore
from toolnexus.testing import open_endpoint


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def serve(model, tmp_path):
    """`async with serve(**options) as ann`: a client of a new server. All servers of a test share one store."""

    @contextlib.asynccontextmanager
    async def serve(team=clerk, server=on_hypercorn, **options):
        with trio.fail_after(PATIENCE):
            async with open_endpoint(model) as endpoint, SqliteStore(tmp_path / "chats.db") as store:
                app = create_app(team, **{"llm": endpoint.llm, "store": store, "authenticate": by_token} | options)
                async with server(app) as url, Client(url) as client:
                    client.app, client.store = app, store
                    yield client

    return serve


@pytest.fixture(
    params=[on_hypercorn, pytest.param(in_fastapi, marks=pytest.mark.slow)], ids=["trio", "mounted-on-asyncio"]
)
def server(request):
    return request.param
