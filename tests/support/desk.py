"""Three agents that hand a conversation to each other, and a model that does what the customer says."""

import re

import trio
from support.cast import member

from toolnexus import ToolContext, define_tool
from toolnexus.testing import tool_call

CARD = "4111111111111111"


def handoff(name, reason="it is theirs"):
    return tool_call("handoff", agent=name, reason=reason)


def redact(event):
    return {"text": re.sub(r"\d{16}", "[card]", event["text"])}


def no_cards(event):
    return "no card numbers" if re.search(r"\d{16}", event["text"]) else None


class Desk:
    """ "to billing" hands off, "pay 5" needs approval, and "a, b" does both. Each agent has a `pay` of its own."""

    def __init__(self, billing=None, **fields):
        self.paid, self.requests = [], []
        self.hanging, self.go_on = trio.Event(), trio.Event()
        self.legal = member("legal", self.till("legal"), soul="You are legal.")
        self.billing = member(
            "billing", self.till("billing"), soul="You are billing.", handoffs=[self.legal], **(billing or {})
        )
        self.triage = member("triage", self.till("triage"), soul="You are triage.", handoffs=[self.billing], **fields)

    def till(self, owner):
        @define_tool(approval=True)
        async def pay(amount: int, ctx: ToolContext) -> str:
            assert ctx.agent == owner
            self.paid.append((owner, amount))
            return f"paid {amount}"

        return pay

    async def model(self, request):
        self.requests.append(request)
        last = request["messages"][-1]
        if last["role"] == "user" and str(last["content"]).startswith(("to ", "pay ")):
            orders = (order.split() for order in last["content"].split(", "))
            calls = [handoff(what) if verb == "to" else tool_call("pay", amount=int(what)) for verb, what in orders]
            return {"tool_calls": calls}
        if last["content"] == "hang":
            self.hanging.set()
            await self.go_on.wait()
        return {"content": f"{request['model']}: {last['content']}"}


def offered(request):
    """The agents to which this request's model may hand off."""
    tools = [tool["function"] for tool in request["tools"] if tool["function"]["name"] == "handoff"]
    return [name for tool in tools for name in tool["parameters"]["properties"]["agent"]["enum"]]
