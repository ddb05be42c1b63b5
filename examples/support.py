"""What service.py and service_fastapi.py share: the support agent, its options, and what clients are told."""

import argparse
import json
import logging
import os

import attrs

from toolnexus import ToolContext, define_tool
from toolnexus.agents import Budget, DoneEvent, RetryEvent, TextEvent, ToolCallEvent, agent
from toolnexus.integrations.prometheus import Metrics
from toolnexus.stores import open_store
from toolnexus.testing import tool_call

log = logging.getLogger("service")


@define_tool(approval=True, idempotent=True)
async def refund(order: int, amount: int, ctx: ToolContext) -> str:
    """Pay an amount back to the customer of an order."""
    # Give your payment provider `call_id` as the idempotency key. A refund that a crash cuts is then safely made again.
    log.info("refunding %s for order %s to %r as %s", amount, order, ctx.deps, ctx.call_id)
    return f"refunded {amount} to {ctx.deps}"


clerk = agent("clerk", does="handles refunds", uses={"tools": [refund]})


def options_for(user):
    """The options of each turn. No request is there to bring them: the turn may run on any replica, at any time."""
    return {"deps": user, "budget": Budget(max_tokens=50_000, max_wall_ms=120_000)}


async def pretend(request):
    """Stands in for a model: it refunds what is broken, and repeats anything else."""
    last = request["messages"][-1]
    if last["role"] == "user" and "broke" in last["content"]:
        return {"tool_calls": [tool_call("refund", order=17, amount=40)]}
    return {"content": f"Order 17: {last['content']}"}


def read_command_line(about):
    """The flags, and the options for `open_conversations`."""
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--store", type=open_store, help="a file for the conversations, or a postgresql:// URL")
    parser.add_argument("--grace", type=float, default=10, help="seconds that requests, then turns, get after SIGTERM")
    flags, name = parser.parse_args(), os.environ.get("TOOLNEXUS_MODEL")
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")
    model = {"llm": {"model": name, "max_output_tokens": 2000}} if name else {"in_process": pretend}
    options = {"store": flags.store, "setup": options_for, "on_metric": Metrics(), "shutdown_ms": flags.grace * 1000}
    return flags, options | model


async def server_sent(attachment):
    """A message's events. Each one's id is its cursor, which a client sends back when it reconnects."""
    async with attachment as events:
        async for event in events:
            match event:
                case TextEvent():
                    data = {"delta": event.delta}
                case RetryEvent():
                    data = {}  # the client drops the deltas of this reply
                case ToolCallEvent():
                    data = {"tool": event.name}
                case DoneEvent():
                    data = summary(event.result)
                case _:
                    continue
            yield f"id: {event.cursor}\nevent: {event.type}\ndata: {json.dumps(data)}\n\n"


async def outcome(chats, user, id):
    async with chats.attach(user, id) as events:
        async for _ in events:
            pass
    return summary(events.result)


def summary(result):
    if result.error:
        log.error("a turn failed: %r", result.text)
    return {
        "status": result.status,
        "text": "" if result.error else result.text,  # a provider's complaint is not for clients
        "limit": result.limit,
        "requests": [attrs.asdict(each) for each in result.requests],
    }


async def open_requests(chats):
    """What waits for a manager, by its id."""
    return {each.request.id: {"user": each.run_id, **attrs.asdict(each.request)} for each in await chats.pending()}
