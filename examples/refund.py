"""A refund process as a workflow: an approval, an escalation, and a follow-up three days later.

python examples/refund.py

While it waits, the process is only rows in the store, and any replica can carry it on. Here a day lasts a second, the
team lead is away, and the manager approves.
"""

import dataclasses
import tempfile
from datetime import timedelta
from decimal import Decimal

import trio

from toolnexus import Answer, ToolContext, define_tool
from toolnexus.agents import Flow, open_conversations, workflow
from toolnexus.stores import SqliteStore

DAY = timedelta(seconds=1)


@dataclasses.dataclass
class Claim:
    order: str
    amount: Decimal


@define_tool(idempotent=True)  # a kill in the middle is safe, since the bank takes each `call_id` once
async def pay(ctx: ToolContext, order: str, amount: Decimal) -> str:
    """Refunds an order."""
    ctx.deps.setdefault(ctx.call_id, amount)
    print(f"paid ${amount} for {order}")
    return f"receipt-{order}"


async def write_to_customer(text: str) -> None:
    print("to the customer:", text)


@workflow
async def refund(flow: Flow, claim: Claim) -> str:
    """Takes a claim from its approval to its follow-up."""
    question = f"Refund ${claim.amount} for {claim.order}?"
    answer = await flow.ask(question, kind="approval", data={"to": "team lead"}, timeout=DAY)
    if answer.reason == "expired":
        answer = await flow.ask(question, kind="approval", data={"to": "manager"})
    if not answer.ok:
        await flow.call(write_to_customer, "We cannot refund this order.")
        return "declined"
    receipt = await flow.call(pay, claim.order, claim.amount)
    await flow.sleep(3 * DAY)
    await flow.call(write_to_customer, f"Has the money arrived? Your receipt is {receipt}.")
    return "refunded"


async def main(folder):
    bank, over = {}, trio.Event()

    async def on_result(key, message_id, result):
        if request := result.pending:
            print(f"to the {request.data['to']}: {request.prompt}")
            if request.data["to"] == "manager":
                await claims.submit(key, Answer(request.id, True))
        elif result.status != "pending":
            print(key, result.text)
            over.set()

    store = SqliteStore(f"{folder}/refunds.db")
    async with open_conversations(refund, store=store, deps=bank, on_result=on_result) as claims:
        await claims.submit("refund/A-17", '{"order": "A-17", "amount": "40.00"}', message_id="claim")
        await over.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, folder)
