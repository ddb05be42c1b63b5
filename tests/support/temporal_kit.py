"""The real servers that the tests of workers need, and what Temporal says of a workflow."""

import asyncio
import os
import uuid

import attrs
import psycopg
import pytest
import trio
from support.postgres_kit import server_url
from temporalio.client import Client


@attrs.frozen
class Servers:
    """Temporal's address, an empty store, and a task queue that nobody else uses."""

    address: str
    store_url: str
    task_queue: str

    async def ask(self, question):
        async def connect_and_ask():
            return await question(await Client.connect(self.address))

        return await trio.to_thread.run_sync(lambda: asyncio.run(connect_and_ask()))

    def hang_up_the_store(self):
        with psycopg.connect(self.store_url, application_name="test", autocommit=True) as db:
            sql = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = %s"
            db.execute(sql, (self.task_queue,))

    async def describe(self, name):
        return await self.ask(lambda client: client.get_workflow_handle(f"{self.task_queue}/{name}").describe())

    async def histories(self, name):
        """Of each execution since the workflow was last started, the latest first."""

        async def fetch(client):
            found, run_id = [], None
            while run_id != "":
                found.append(
                    await client.get_workflow_handle(f"{self.task_queue}/{name}", run_id=run_id).fetch_history()
                )
                run_id = found[-1].events[0].workflow_execution_started_event_attributes.continued_execution_run_id
            return found

        return await self.ask(fetch)


@pytest.fixture(name="servers")
def servers_fixture():
    if not (address := os.environ.get("TOOLNEXUS_TEST_TEMPORAL")):
        pytest.skip("needs Temporal and PostgreSQL: set TOOLNEXUS_TEST_TEMPORAL and _POSTGRES, as .ci/run does")
    name = f"test_{uuid.uuid4().hex}"
    with server_url() as url, psycopg.connect(url, autocommit=True) as db:
        db.execute(f"CREATE SCHEMA {name}")
        yield Servers(
            address, f"{url}{'&' if '?' in url else '?'}application_name={name}&options=-csearch_path%3D{name}", name
        )
        db.execute(f"DROP SCHEMA {name} CASCADE")


async def until(condition):
    """Another process or a server gives no sign, so ask until it is so."""
    while not await condition():  # noqa: ASYNC110
        await trio.sleep(0.05)
