"""A support desk for two shops: triage hands over to billing or to a person, and no card number is ever stored.

    python examples/support_desk.py [FILE or postgresql:// URL]

It needs no API key. With TOOLNEXUS_MODEL set, a real model answers.
"""

import os
import re
import sys

import attrs
import trio

from toolnexus import Answer, ToolContext, define_tool, http_tool
from toolnexus.agents import agent, open_conversations
from toolnexus.stores import open_store
from toolnexus.testing import open_endpoint, replay, tool_call

CARD = re.compile(r"\b(?:\d[ -]?){12,18}\d\b")


@attrs.frozen
class Shop:
    name: str
    llm: dict  # each shop may have a model and an account of its own
    orders_key: str


def redact(event):
    return {"text": CARD.sub("[card]", event["text"])}


def no_promises(event):
    return "the answer made a promise that only a person may make" if "guarantee" in event["text"] else None


@define_tool(approval=True)
async def refund(amount: int, ctx: ToolContext) -> str:
    """Pay an amount back to the customer."""
    return f"{ctx.deps.name} has refunded {amount}."


get_order = http_tool(
    name="get_order",
    description="Look up an order.",
    url="${ORDERS_URL}/orders/{order}",
    headers=lambda ctx: {"Authorization": f"Bearer {ctx.deps.orders_key}"},
)
person = agent("person", does="gets a human colleague", soul="Say only that a colleague will be here shortly.")
billing = agent("billing", does="refunds", soul="Be fair.", uses={"tools": [get_order, refund]}, handoffs=[person])
triage = agent(
    "triage",
    does="greets customers",
    soul=lambda shop: f"You greet the customers of {shop.name}.",
    handoffs=[billing, person],
    on_input=[redact],  # these two bind whoever has the conversation
    on_output=[redact, no_promises],
)


async def customer_says(chats, key, text, message_id):
    """While a person has the conversation, no model answers."""
    if (view := await chats.inspect(key)) and view.agent == "person":
        return await chats.append(key, text, role="user", message_id=message_id)
    result = await chats.send(key, text, message_id=message_id)
    while result.pending:  # a real desk would ask a manager
        result = await chats.resume(key, Answer(result.pending.id, True))
    if result.limit == "blocked":
        print(f"(withheld: {result.text})")


async def pretend(request):
    """Stands in for a model."""
    soul, last = request["messages"][0]["content"], request["messages"][-1]["content"]
    if "colleague" in soul:
        return {"content": "A colleague will be here shortly."}
    if "human" in last:
        return {"tool_calls": [tool_call("handoff", agent="person", reason="asked for one")]}
    if "charged twice" in last:
        return {"tool_calls": [tool_call("handoff", agent="billing", reason="a double charge")]}
    if "handed over" in last:
        return {"tool_calls": [tool_call("refund", amount=40)]}
    if "greet" in soul:
        return {"content": f"Welcome to {soul.split()[-1]}"}
    return {"content": "I guarantee it." if "again" in last else last}


async def main(where):
    async with open_endpoint(pretend) as endpoint, open_store(where) as store:
        llm = {"model": name} if (name := os.environ.get("TOOLNEXUS_MODEL")) else endpoint.llm
        shops = {"acme": Shop("Acme", llm, "acme-key"), "bolt": Shop("Bolt", llm, "bolt-key")}

        def setup(key):
            shop = shops[key.partition("/")[0]]
            return {"deps": shop, "llm": shop.llm}

        async with open_conversations(triage, store=store, setup=setup) as chats:
            key, other = f"acme/{os.urandom(4).hex()}", f"bolt/{os.urandom(4).hex()}"
            await customer_says(chats, key, "Card 4111 1111 1111 1111 was charged twice.", "m1")
            await customer_says(chats, key, "Will it happen again?", "m2")

            # A bad conversation becomes a test. The recorded replies and results answer, so nothing is paid twice.
            first, *_ = await replay(triage, await chats.history(key), deps=shops["acme"])
            print(f"(replayed: {first.agent} says {first.text!r})")
            await chats.fork(key, f"{key}-for-review")

            await chats.rewind(key, before="m2")  # the customer edits that message
            await customer_says(chats, key, "Get me a human.", "m2")
            await customer_says(chats, key, "It is the card 4111111111111111.", "m3")
            await chats.append(key, "I have blocked it.", role="assistant", author="sam")
            await chats.handoff(key, "triage")
            await customer_says(chats, key, "Thanks.", "m4")
            await customer_says(chats, other, "Hello.", "m1")
            for line in await chats.dialogue(key) + await chats.dialogue(other):
                print(f"{line['author'] or 'customer'}: {line['content']}")


if __name__ == "__main__":
    trio.run(main, sys.argv[1] if len(sys.argv) > 1 else "desk.db")
