"""Whether a server's answers cost by the page: `python benchmarks/listing.py [FEW MANY]`.

One caller has FEW tasks, and then MANY. Each waits for an approval, in a context whose id starts like that of the
measured thread. It prints the CPU of a request at each size, client included. It needs the extra `serve`.
"""

import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx
import trio

from toolnexus import define_tool
from toolnexus.agents import agent
from toolnexus.integrations.web import create_app
from toolnexus.stores import SqliteStore
from toolnexus.testing import tool_call

ROUNDS = 15
ids = map(str, itertools.count())


async def model(request):
    asks = request["messages"][-1]["content"] == "refund"
    return {"tool_calls": [tool_call("refund")]} if asks else {"content": "Hello."}


async def a2a(client, method, **params):
    call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return (await client.post("/a2a", json=call, headers={"A2A-Version": "1.0"})).json()["result"]


async def add_task(client):
    message = {"messageId": "m", "contextId": f"t{next(ids)}", "role": "ROLE_USER", "parts": [{"text": "refund"}]}
    task = (await a2a(client, "SendMessage", message=message))["task"]
    assert task["status"]["state"] == "TASK_STATE_INPUT_REQUIRED", task


async def list_all(client):
    assert len((await a2a(client, "ListTasks"))["tasks"]) == 50


async def list_by_status(client):
    assert len((await a2a(client, "ListTasks", status="TASK_STATE_INPUT_REQUIRED"))["tasks"]) == 50


async def ag_ui_message(client):
    run = {"threadId": "t", "runId": "r", "messages": [{"id": next(ids), "role": "user", "content": "hello"}]}
    assert "RUN_FINISHED" in (await client.post("/ag-ui", json=run)).text


async def cpu_of(request, client):
    times = []
    for _ in range(ROUNDS):
        before = time.process_time()
        await request(client)
        times.append(time.process_time() - before)
    return statistics.median(times)


async def measure(name, store, few, many):
    clerk = agent("clerk", does="refunds", uses={"tools": [define_tool(lambda: "paid", name="refund", approval=True)]})
    app = create_app(clerk, store=store, in_process=model, max_requests=many)
    costs = {list_all: [], list_by_status: [], ag_ui_message: []}
    async with app.lifespan(), httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as c:
        for more in few, many - few:
            for _ in range(more):
                await add_task(c)
            for request, found in costs.items():
                found.append(await cpu_of(request, c))
    for request, (before, after) in costs.items():
        print(
            f"{name}, {request.__name__}: {before * 1000:.1f} ms among {few:,} tasks, "
            f"{after * 1000:.1f} ms among {many:,} ({after / before:.2f}x)"
        )


async def main(few=200, many=2000):
    await measure("in memory", None, few, many)
    with tempfile.TemporaryDirectory() as folder:
        async with SqliteStore(Path(folder, "runs.db")) as store:
            await measure("SQLite", store, few, many)


if __name__ == "__main__":
    trio.run(main, *map(int, sys.argv[1:]))
