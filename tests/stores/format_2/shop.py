"""The agents whose runs are in the frozen stores, and what is compared of a stored run. Only public names are used."""

import base64
import json

from toolnexus import Document, Image, define_tool
from toolnexus.agents import agent

DOT = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")
PHOTO = Image(DOT + bytes(900), "image/gif")  # large enough to be stored apart from the records
ICON = Image(DOT, "image/gif")
POLICY = Document("Måltider refunderes.".encode(), "text/plain")
USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "cost": 0.25}
ITEMS = ["say a", "pay 11", "fail", "say b", "delegate pay 12", "look 13", "say c", "say d"]


class Shop:
    """A clerk with two helpers, and a model that does what the user's message says, such as "pay 40".

    `effects` lists what the tools did, and `asked` what the model was sent. `on_step` is awaited with the name of each
    step as it begins, which is where the writing script kills its process.
    """

    def __init__(self, on_step=None, *, is_broken=False):
        self.effects, self.asked = [], []
        self._on_step, self._is_broken = on_step, is_broken
        tools = self._tools()

        def member(name, **fields):
            return agent(name, does="helps", soul=f"You are the {name}.", model=name, uses={"tools": tools}, **fields)

        self.helper = member("helper", team=[member("junior")])
        self.clerk = member("clerk", team=[self.helper], background=True)
        self.options = {"in_process": self.generate, "guardrails": [self._guardrail]}

    async def _step(self, name):
        if self._on_step:
            await self._on_step(name)

    async def _guardrail(self, call):
        await self._step(f"check {call['name']}")

    def _tools(self):
        async def do(effect):
            self.effects.append(effect)
            await self._step(effect)

        @define_tool(approval=True)
        async def pay(amount: int) -> str:
            await do(f"pay {amount}")
            return f"paid {amount}"

        @define_tool(idempotent=True)
        async def look(order: int) -> str:
            await do(f"look {order}")
            return f"found {order}"

        @define_tool
        async def mail(order: int) -> str:
            await do(f"mail {order}")
            return f"mailed {order}"

        @define_tool
        async def photo() -> list[str | Image]:
            await do("photo")
            return ["The parcel:", PHOTO]

        return [pay, look, mail, photo]

    async def generate(self, request):
        self.asked.append(request["messages"])
        last = request["messages"][-1]
        text = last["content"]
        if not isinstance(text, str):
            return {"content": f"I see {len(text)} parts.", "usage": USAGE}
        await self._step(f"{request['model']} reads {text}")
        if text == "fail" and self._is_broken:
            raise ValueError("the model is down")
        calls = [_call(order) for order in text.split(" and ")] if last["role"] == "user" else [None]
        if None in calls:
            return {"content": f"Done: {text}", "usage": USAGE}
        ids = (f"call_{len(request['messages'])}_{place}" for place in range(len(calls)))
        calls = [{"id": id, "name": name, "arguments": args} for id, (name, args) in zip(ids, calls, strict=True)]
        return {"tool_calls": calls, "usage": USAGE}


def _call(order):
    match order.split(" ", 1):
        case ["pay", amount]:
            return "pay", {"amount": int(amount)}
        case ["look" | "mail" as name, number]:
            return name, {"order": int(number)}
        case ["photo"]:
            return "photo", {}
        case ["delegate", prompt]:
            return "task", {"agent": "helper", "prompt": prompt}
        case ["pass", prompt]:
            return "task", {"agent": "junior", "prompt": prompt}
        case ["start", prompt]:
            return "start_task", {"agent": "helper", "prompt": prompt}
    return None


def described(run):
    """What a reader sees of a `RunView`, as JSON values, without times and random ids."""
    handles = {
        handle.id: {
            "agent": handle.agent,
            "key": handle.key,
            "background": handle.background,
            "state": handle.state,
            "result": [handle.status, handle.text, handle.limit],
            "spend": [handle.turns, handle.own_tokens, handle.total_tokens, float(handle.cost_usd or 0)],
            "requests": [[request.kind, request.tool, request.args] for request in handle.requests],
            "tools": sorted([span.tool, str(span.status)] for span in handle.spans if span.tool),
            "history": handle.history,
            "messages": "the history" if handle.messages == handle.history else handle.messages,
        }
        for handle in run.handles
    }
    return json.loads(json.dumps({"status": run.status, "title": run.title, "handles": handles}))
