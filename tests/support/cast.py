"""Agents and tools that the runtime's tests share."""

import trio

from toolnexus import Answer, define_tool
from toolnexus.agents import AgentRuntime, agent
from toolnexus.testing import ScriptedModel, tool_call


def member(name, *tools, **fields):
    """An agent whose model has its name, so that one script can hold a whole team."""
    return agent(name, does=f"plays {name}", model=name, uses={"tools": list(tools)}, **fields)


def runtime(top, script, **options):
    model = script if script is None or callable(script) else ScriptedModel(script)
    return AgentRuntime(registry=top.registry(), in_process=model, **options)


def task(name, prompt="go"):
    return tool_call("task", agent=name, prompt=prompt)


async def hang(request):
    await trio.sleep_forever()


def slow(seconds, step):
    async def wait(request):
        await trio.sleep(seconds)
        return step

    return wait


def echo(request):
    return request["messages"][-1]["content"]


@define_tool
async def nap(seconds: float) -> str:
    await trio.sleep(seconds)
    return f"slept {seconds:g}"


def till(**options):
    """A tool that pays, and the list of what it has paid."""
    paid = []

    @define_tool(**options)
    async def pay(amount: int) -> str:
        paid.append(amount)
        return f"paid {amount}"

    return pay, paid


def yes(request):
    return Answer(request.id, True)


def results(messages):
    return [message["content"] for message in messages if message["role"] == "tool"]


def roles(messages):
    return [message["role"] for message in messages]


def living_tasks():
    return trio.lowlevel.current_statistics().tasks_living
