"""Our workflows, on a cluster's workers."""

import contextlib
import dataclasses
from datetime import timedelta
from typing import Any

import pytest
import trio
from cli.kit import PIPES, started
from support.temporal_kit import servers_fixture, until  # noqa: F401
from support.workflow_kit import Model, payments, writer

from toolnexus import Answer, ConfigError
from toolnexus.agents import Flow, workflow
from toolnexus.integrations.temporal import open_cluster
from toolnexus.stores import PostgresStore

pytestmark = pytest.mark.slow


@dataclasses.dataclass
class Order:
    amount: int
    note: str = ""


@pytest.fixture
async def cluster(servers):
    with trio.fail_after(100):
        store = PostgresStore(servers.store_url)
        async with store, open_cluster(servers.address, store=store, task_queue=servers.task_queue) as cluster:
            yield cluster


@contextlib.asynccontextmanager
async def working(cluster, *agents, model=None):
    async def work(task_status):
        await cluster.serve(*agents, task_status=task_status, in_process=model or Model(), grace_ms=0)

    async with trio.open_nursery() as nursery:
        await nursery.start(work)
        yield
        nursery.cancel_scope.cancel()


async def test_only_workers_run_the_function_through_a_sleep_a_question_and_a_failure(cluster):
    (pay, paid), model, entered = payments(), Model(fails=["x"]), []

    @workflow
    async def job(flow: Flow, order: Order) -> Order:
        entered.append(order)
        await flow.call(pay, order.amount)
        await flow.sleep(timedelta(milliseconds=100))
        answer = await flow.ask("Which?")
        return Order(await flow.call(pay, 2), (await flow.run(writer, answer.data)).text)

    with pytest.raises(ConfigError, match="amount"):
        await cluster.start(job, "{}")
    await cluster.start(job, Order(1), run_id="r")
    assert entered == []
    async with working(cluster, job):
        asked = await cluster.result(job, "r")
    await cluster.answer(job, Answer(asked.pending.id, True, "x"), run_id="r")
    assert (len(entered), paid) == (1, [1])
    async with working(cluster, job, model=model):
        assert (await cluster.result(job, "r")).status == "error"
        model.fails.clear()
        assert (await cluster.run(job, '{"amount": 1, "note": ""}', run_id="r")).output == Order(2, "writer(x)")
    assert paid == [1, 2]


async def test_a_question_expires_with_no_caller(cluster):
    ended = trio.Event()

    @workflow
    async def job(flow: Flow) -> str:
        answer = await flow.ask("Well?", timeout=timedelta(seconds=1))
        ended.set()
        return answer.reason

    async with working(cluster, job):
        await cluster.start(job, "", run_id="r")
        with trio.fail_after(9):  # sooner than a parked run is looked at anyway
            await ended.wait()
        assert (await cluster.run(job, "", run_id="r")).output == "expired"


@pytest.mark.parametrize("typed", [True, False])
async def test_a_job_takes_values_and_goes_on_from_the_step_that_failed(cluster, typed):
    (pay, paid), model = payments(), Model(fails=["2"])

    async def settle(flow, order):
        amount = order.amount if typed else order["amount"]
        await flow.call(pay, amount)
        await flow.run(writer, str(amount))
        return str(amount)

    settle.__annotations__["order"] = Order if typed else Any
    job = workflow(settle)

    async def outputs():
        async with cluster.map(job, [Order(1), {"amount": 2}], job="j") as items:
            return {item.index: item.result.output async for item in items}

    async with working(cluster, job, model=model):
        assert await outputs() == {0: "1", 1: None}
        model.fails.clear()
        assert await outputs() == {0: "1", 1: "2"}
    assert sorted(paid) == [1, 2]


PROCESS = """
import os
from datetime import timedelta

from toolnexus.agents import workflow


def stamp(form: str) -> int:
    with open("stamps", "a") as log:
        log.write(f"{form}\\n")
    return os.getpid()


@workflow
async def job(flow) -> list[int]:
    first = await flow.call(stamp, "first")
    await flow.sleep(timedelta(seconds=3))
    return [first, await flow.call(stamp, "second")]
"""


async def test_another_worker_carries_on_after_a_kill_in_a_sleep(cluster, servers, tmp_path):
    (tmp_path / "process.py").write_text(PROCESS)
    exec(PROCESS, names := {})
    flags = "--temporal", servers.address, "--task-queue", servers.task_queue, "--store", servers.store_url

    async def sleeps():
        async with PostgresStore(servers.store_url) as store:
            return len((await store.read("r")).handles[0].steps) == 2

    await cluster.start(names["job"], "", run_id="r")
    async with started(tmp_path, "worker", "process:job", *flags, **PIPES) as victim:
        await until(sleeps)
    async with started(tmp_path, "worker", "process:job", *flags, **PIPES) as survivor:
        assert (await cluster.result(names["job"], "r")).output == [victim.pid, survivor.pid]
    assert (tmp_path / "stamps").read_text().split() == ["first", "second"]
