"""However a function's tasks wait for each other, it parks at each question, and replays to the same result."""

import asyncio
import contextlib
import time

import anyio
import pytest
import trio
import trio_util
from support.workflow_kit import DyingStore, Model, payments, writer

from toolnexus import Answer
from toolnexus.agents import workflow


async def answered(function):
    """Answer each question with its own prompt. Gives the output, and how often the workflow has parked."""
    job, model = workflow(function), Model()
    options = {"store": DyingStore(), "run_id": "r", "in_process": model}
    result, times = await job.run(**options), 0
    while result.status == "pending":
        result, times = await job.resume(Answer(result.pending.id, True, result.pending.prompt), **options), times + 1
    assert result.status == "done", result.text
    assert len(model.prompts) == len(set(model.prompts))
    return result.output, times


async def through_a_channel(flow):
    send, receive = trio.open_memory_channel(0)

    async def produce():
        async with send:
            for prompt in "ab":
                await send.send((await flow.ask(prompt)).data)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(produce)
        return [(await flow.run(writer, each)).text[-2] async for each in receive]


async def through_task_status(flow):
    async def ask(task_status):
        task_status.started((await flow.ask("a")).data)
        await flow.ask("b")

    async with trio.open_nursery() as nursery:
        return [await nursery.start(ask), "b"]


async def through_trio_util(flow):
    value = trio_util.AsyncValue("")

    async def ask():
        value.value = (await flow.ask("a")).data
        await trio.sleep_forever()

    await trio_util.wait_any(ask, lambda: value.wait_value("a"))
    return [value.value, (await flow.ask("b")).data]


async def through_anyio(flow):
    send, receive = anyio.create_memory_object_stream(0)

    async def produce():
        async with send:
            for prompt in "ab":
                await send.send((await flow.ask(prompt)).data)

    async with anyio.create_task_group() as group, receive:
        group.start_soon(produce)
        return [each async for each in receive]


async def through_a_generator(flow):
    async def answers():
        for prompt in "ab":
            yield (await flow.ask(prompt)).data

    async with contextlib.aclosing(answers()) as each:
        return [answer async for answer in each]


async def through_a_task_group(flow):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(flow.ask(prompt)) for prompt in "ab"]
        group.create_task(flow.run(writer, "c"))
    return [task.result().data for task in tasks]


async def through_timeouts(flow):
    async with asyncio.timeout(100):
        return [(await asyncio.wait_for(flow.ask(prompt), 100)).data for prompt in "ab"]


async def through_as_completed(flow):
    return sorted([(await each).data for each in asyncio.as_completed([flow.ask("a"), flow.ask("b")])])


async def through_a_queue(flow):
    queue, got = asyncio.Queue(), []

    async def work():
        while True:
            got.append((await flow.ask(await queue.get())).data)
            queue.task_done()

    workers = [asyncio.create_task(work()) for _ in range(3)]
    queue.put_nowait("a")
    queue.put_nowait("b")
    await queue.join()
    for worker in workers:
        worker.cancel()
    await asyncio.wait(workers)
    return sorted(got)


ON_EITHER = [through_anyio, through_a_generator]


@pytest.mark.parametrize("function", [through_a_channel, through_task_status, through_trio_util, *ON_EITHER])
async def test_it_parks_on_trio(function):
    with trio.fail_after(20):
        assert await answered(function) == (["a", "b"], 2)


@pytest.mark.parametrize(
    "function", [through_a_task_group, through_timeouts, through_as_completed, through_a_queue, *ON_EITHER]
)
def test_it_parks_on_asyncio_and_leaves_no_task(function):
    async def main():
        async with asyncio.timeout(20):
            return await answered(function), len(asyncio.all_tasks())

    assert asyncio.run(main()) == ((["a", "b"], 2), 1)


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
@pytest.mark.parametrize("how", ["sleep", "thread", "process"])
def test_a_task_that_waits_for_the_outside_finishes_before_parking(backend, how):
    pay, paid = payments()

    class Branch:
        def __init__(self, flow):
            self.flow = flow

        async def work(self):
            if how == "process":
                await anyio.run_process(["sleep", "0.05"])
            else:
                await (anyio.sleep(0.05) if how == "sleep" else anyio.to_thread.run_sync(time.sleep, 0.05))
            await self.flow.call(pay, 1)

    @workflow
    async def job(flow):
        async with anyio.create_task_group() as group:
            group.start_soon(Branch(flow).work)
            await flow.ask("Well?")

    assert (anyio.run(job.run, backend=backend).status, paid) == ("pending", [1])


def test_a_cancel_on_asyncio_ends_the_tasks_that_the_function_has_started():
    async def main():
        began = asyncio.Event()

        @workflow
        async def job(flow):
            async def later():
                began.set()
                await asyncio.sleep(100)
                await flow.ask("Well?")

            await asyncio.wait([asyncio.create_task(later())])

        async def run():
            await job.run()

        caller = asyncio.create_task(run())
        await began.wait()
        caller.cancel()
        await asyncio.wait([caller])
        return len(asyncio.all_tasks())

    assert asyncio.run(main()) == 1
