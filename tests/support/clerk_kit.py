"""A clerk whose tools take a second each, so that a test can act while one of them runs."""

import trio

from toolnexus import define_tool
from toolnexus.agents import AgentRuntime, agent
from toolnexus.testing import ScriptedModel, tool_call


@define_tool(approval=True)
async def pay():
    await trio.sleep(1)
    return "paid"


@define_tool(idempotent=True)
async def nap():
    await trio.sleep(1)
    return "rested"


def clerk(**options):
    return agent("clerk", does="pays", uses={"tools": [pay, nap]}, model="clerk", **options)


def runtime(*steps, **options):
    """Its clerk takes these steps, and its boss delegates to the clerk."""
    boss = [tool_call("task", agent="clerk", prompt="go"), "finished"]
    return AgentRuntime(in_process=ScriptedModel({"clerk": [*steps, "ok"], "boss": boss}), **options)


def stored(store, *steps):
    return runtime(*steps, registry=clerk().registry(), store=store, run_id="run")
