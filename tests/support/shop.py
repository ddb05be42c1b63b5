"""A clerk whose model does what the customer's latest message says, for tests of conversations."""

import contextlib

import trio
from support.cast import member, task, till

from toolnexus.agents import open_conversations
from toolnexus.testing import tool_call

USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15, "cost": 0.01}


class Shop:
    """ "pay 5" calls a tool that needs approval, "ask pay 5" has the teller do so, and "hang" never answers."""

    def __init__(self, **fields):
        self.pay, self.paid = till(approval=True)
        self.clerk = member("clerk", self.pay, team=[member("teller", self.pay)], **fields)
        self.requests, self.hanging = [], trio.Event()
        self.go_on = trio.Event()

    async def model(self, request):
        self.requests.append(request)
        last = request["messages"][-1]
        verb, _, rest = str(last["content"]).partition(" ")
        if last["role"] == "user" and verb in ("pay", "ask"):
            calls = [task("teller", rest)] if verb == "ask" else [tool_call("pay", amount=int(n)) for n in rest.split()]
            return {"tool_calls": calls, "usage": USAGE}
        if verb == "hang":
            self.hanging.set()
            await self.go_on.wait()
        return {"content": f"re: {last['content']}", "usage": USAGE}


def said(history, role="user"):
    return [message["content"] for message in history if message["role"] == role]


async def shown(chats, key="k"):
    return [line["content"] for line in await chats.dialogue(key)]


def serve(shop, options):
    return open_conversations(shop.clerk, in_process=shop.model, **options)


@contextlib.asynccontextmanager
async def cancelled_after(event, call):
    """Start the call, run the block once the event is set, and then cancel the call."""
    async with trio.open_nursery() as nursery:
        nursery.start_soon(call)
        await event.wait()
        yield
        nursery.cancel_scope.cancel()


def assert_valid(history):
    """Each call has exactly one result, straight after it."""
    due = []
    for message in history:
        assert (message["role"] == "tool") == bool(due)
        if due:
            assert message["tool_call_id"] == due.pop(0)
        else:
            due = [call["id"] for call in message.get("tool_calls") or ()]


class ReleasedStore:
    """It has only what the first release asked of a store."""

    def __init__(self):
        self.runs = {}

    async def open(self, run_id):
        kept = self.runs.setdefault(run_id, [])

        class Journal:
            async def read(self):
                return list(kept)

            async def append(self, records, *, status, requests):
                kept.extend(records)

            async def aclose(self):
                pass

        return Journal()

    def after_a_crash(self):
        """What a process that was killed at this moment would leave."""
        left = ReleasedStore()
        left.runs = {run_id: list(records) for run_id, records in self.runs.items()}
        return left
