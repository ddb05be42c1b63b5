"""An approval that outlives its process. It needs no key: a function stands in for the model.

python examples/approval.py ask      # parks the refund, and exits
python examples/approval.py yes      # or `no`; any time later
"""

import argparse

import trio

from toolnexus import Answer, define_tool
from toolnexus.agents import agent
from toolnexus.stores import SqliteStore, StoreError


@define_tool(approval=True)
def refund(order: int, amount: int) -> str:
    """Pay an amount back to the customer of an order."""
    print(f"(paying {amount} for order {order})")
    return f"refunded {amount}"


def model(request):
    last = request["messages"][-1]
    if last["role"] == "tool":
        return {"content": f"Order 17: {last['content']}"}
    return {"tool_calls": [{"name": "refund", "arguments": {"order": 17, "amount": 40}}]}


clerk = agent("clerk", does="handles refunds", uses={"tools": [refund]})


async def ask(store):
    result = await clerk.run("Order 17 arrived broken.", in_process=model, store=store)
    print(f"{result.status}: {result.pending.tool} {result.pending.args}")


async def answer(store, ok):
    waiting = await store.pending()
    for each in waiting:
        result = await clerk.resume(Answer(each.request.id, ok), in_process=model, store=store, run_id=each.run_id)
        print(f"{result.status}: {result.text}")
    if not waiting:
        print("Nothing waits for an answer.")


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["ask", "yes", "no"])
    parser.add_argument("--store", type=SqliteStore, default="approvals.db", metavar="PATH")
    args = parser.parse_args()
    try:
        await (ask(args.store) if args.step == "ask" else answer(args.store, args.step == "yes"))
    except StoreError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    trio.run(main)
