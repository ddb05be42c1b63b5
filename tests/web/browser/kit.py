"""A team and its model for the console's tests in a browser, and what a user does on the page."""

import base64
import threading

import trio
from playwright.sync_api import expect

from toolnexus import ProviderError
from toolnexus.testing import tool_call

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
TEAM = '''
from toolnexus import define_tool
from toolnexus.agents import agent

@define_tool(approval=True)
def refund(order: int, amount: float, note: str) -> str:
    """Pay money back."""
    with open("refunds.txt", "a") as file:
        print(order, amount, note, file=file)
    return "paid"

reader = agent("reader", does="reads", uses={"tools": [refund]})
clerk = agent("clerk", does="helps customers", uses={"tools": [refund]}, team=[reader])
'''


class Model:
    """Does what the first word of the user's message says. It runs in a thread of its own."""

    def __init__(self):
        self.requests, self.release = [], threading.Event()

    async def __call__(self, request):
        self.requests.append(request)
        return await self._reply(request["messages"]) | {"usage": {"prompt_tokens": 10, "completion_tokens": 5}}

    async def _reply(self, messages):
        said = messages[-1]["content"]
        if messages[-1]["role"] == "tool":
            results = [message["content"] for message in messages if message["role"] == "tool"]
            return {"content": f"{len(results)} results: {' / '.join(results[-2:])}"}
        if not isinstance(said, str):
            return {"content": f"I see {', '.join(part['type'] for part in said)}"}
        verb, _, rest = said.partition(" ")
        match verb:
            case "delegate":
                return {"tool_calls": [tool_call("task", agent="reader", prompt=each) for each in rest.split(", ")]}
            case "many":
                prompts = [*(f"say {number}" for number in range(1, int(rest))), "hold"]
                return {"tool_calls": [tool_call("task", agent="reader", prompt=each) for each in prompts]}
            case "refund":
                return {"content": rest, "tool_calls": [tool_call("refund", order=2**53 + 1, amount=500, note=rest)]}
            case "pay":
                calls = [tool_call("refund", order=1, amount=int(each), note="") for each in rest.split()]
                return {"tool_calls": calls}
            case "fail":
                raise ProviderError("the model is out of order", status=400)
            case "hold":
                while not self.release.is_set():  # noqa: ASYNC110
                    await trio.sleep(0.02)
                return {"content": "released"}
        return {"content": rest}


def say(page, text):
    box = page.get_by_label("Message", exact=True)
    box.fill(text)
    box.press("Enter")
    expect(box).to_have_value("")


def row(page, name):
    return page.locator(f'[data-agent$="/{name}"]')


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)
