"""The example services on two replicas, through a rolling deploy and a kill, with clients that keep hanging up."""

import collections
import contextlib
import functools
import os
import random
import re
import subprocess
import sys

import httpx
import pytest
import trio
from httpx_sse import aconnect_sse
from support.example_processes import EXAMPLES, environment

from toolnexus.agents import agent, open_conversations
from toolnexus.stores import open_store
from toolnexus.testing import open_endpoint, tool_call

CUSTOMERS = int(os.environ.get("TOOLNEXUS_TEST_CUSTOMERS", 4))
WORDS = " and so on" * 10

# httpx leaves the generator of a request's body unclosed if the request is cut while it is being sent.
pytestmark = pytest.mark.filterwarnings("ignore:Async generator 'httpx._content.ByteStream:ResourceWarning")


async def model(request):
    last = request["messages"][-1]
    if order := re.fullmatch(r"Refund (\d+)", last["content"]):
        return {"tool_calls": [tool_call("refund", order=int(order[1]), amount=40)]}
    return {"content": last["content"] + WORDS}


class Site:
    """The replicas, and their clients. A client picks a replica for each request, as a load balancer would."""

    def __init__(self, command, endpoint, log, nursery, client):
        self.command, self.endpoint, self.log, self.nursery, self.client = command, endpoint, log, nursery, client
        self.replicas, self.is_stable = {}, False  # the processes, by address
        self.random, self.sent, self.refunds = random.Random(0), collections.defaultdict(list), []

    async def start(self):
        known = len(self._addresses())
        with self.log.open("a") as log:
            options = {"env": environment(self.endpoint), "stderr": log, "stdout": subprocess.DEVNULL, "check": False}
            process = await self.nursery.start(functools.partial(trio.run_process, self.command, **options))
        while len(self._addresses()) == known:  # noqa: ASYNC110
            await trio.sleep(0.05)
        self.replicas[self._addresses()[-1]] = process

    def _addresses(self):
        return re.findall(r"unning on (http://127\.0\.0\.1:\d+)", self.log.read_text())

    def oldest(self):
        return self.replicas.pop(next(iter(self.replicas)))

    def anywhere(self, path):
        return self.random.choice(list(self.replicas)) + path

    async def ask(self, user, prompt):
        """Return the text that was streamed, and the result."""
        self.sent[user].append(prompt)
        result, text = None, ""
        headers, body = {"X-User": user}, {"prompt": prompt, "id": f"m{len(self.sent[user])}"}
        while result is None:
            with contextlib.suppress(httpx.TransportError), trio.CancelScope() as connection:
                async with (
                    aconnect_sse(self.client, "POST", self.anywhere("/ask"), json=body, headers=headers) as source,
                    contextlib.aclosing(source.aiter_sse()) as events,
                ):
                    async for event in events:
                        headers["Last-Event-ID"] = event.id
                        if event.event == "done":
                            result = event.json()
                        text = "" if event.event == "retry" else text + event.json().get("delta", "")
                        if self.random.random() < 0.2:
                            connection.cancel()
        return text, result

    async def approve(self, request):
        """The manager closes the tab once the request has left the list."""
        while True:
            with contextlib.suppress(httpx.HTTPError):
                if request["id"] not in (await self.client.get(self.anywhere("/approvals"))).raise_for_status().text:
                    return
                with trio.move_on_after(0.1):
                    await self.client.post(self.anywhere(f"/approvals/{request['id']}"), json={"ok": True})

    async def customer(self, user):
        while not self.is_stable:
            self.refunds.append((order := str(len(self.refunds)), user))
            [request] = (await self.ask(user, f"Refund {order}"))[1]["requests"]
            await self.approve(request)
            text, result = await self.ask(user, f"Any news of {order}?")
            assert result["status"] == "done" and text == result["text"] == f"Any news of {order}?{WORDS}"


@pytest.mark.slow
@pytest.mark.parametrize("example", ["service.py", "service_fastapi.py"])
async def test_no_message_is_lost_and_each_refund_is_made_once(example, new_postgres_url, tmp_path):
    url, log = new_postgres_url(), tmp_path / "log"
    command = [sys.executable, EXAMPLES / example, "--port=0", f"--store={url}", "--grace=0.1"]
    log.touch()
    with trio.fail_after(110):
        async with (
            open_endpoint(model, chunk_delay_ms=20) as endpoint,
            httpx.AsyncClient(trust_env=False, timeout=60) as client,
            trio.open_nursery() as processes,
        ):
            site = Site(command, endpoint, log, processes, client)
            await site.start()
            await site.start()
            async with trio.open_nursery() as customers:
                for number in range(CUSTOMERS):
                    customers.start_soon(site.customer, f"customer-{number}")
                for end in "terminate", "terminate", "kill":
                    await site.start()
                    getattr(site.oldest(), end)()
                site.is_stable = True
            processes.cancel_scope.cancel()
    # A refund that the kill cuts is made again under the same idempotency key.
    made = set(re.findall(r"refunding 40 for order (\d+) to '(\S+)' as (\S+)", log.read_text()))
    assert sorted(each[:2] for each in made) == sorted(site.refunds)
    assert len({key for *_, key in made}) == len(made)
    async with open_store(url) as store, open_conversations(agent("clerk", does="-"), store=store, work=False) as chats:
        for user, sent in site.sent.items():
            assert [each["content"] for each in await chats.history(user) if each["role"] == "user"] == sent
        assert await chats.scheduled() == await chats.pending() == []
