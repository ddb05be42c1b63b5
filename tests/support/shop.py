"""A clerk whose model does what the customer's latest message says, for tests of conversations."""

import trio
from support.cast import member, task, till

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
