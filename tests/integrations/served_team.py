"""An MCP server for the tests: a team of two, and two tools."""

import sys

import trio

from toolnexus import Answer, builtin_tools, define_tool
from toolnexus.agents import agent
from toolnexus.integrations.mcp import serve_stdio


def model(request):
    last = request["messages"][-1]
    if last["role"] == "tool":
        return {"content": f"heard {last['content']}"}
    tool = request["tools"][0]["function"]["name"]
    arguments = {"agent": "worker", "prompt": last["content"]} if tool == "task" else {"command": last["content"]}
    return {"tool_calls": [{"name": tool, "arguments": arguments}]}


async def serve(folder, mode):
    @define_tool
    def add(a: int, b: int, ctx) -> int:
        """Adds."""
        print("this must not reach the client")
        return a + b + ctx.deps

    worker = agent("worker", does="runs commands", uses={"tools": builtin_tools(folder, ["bash"], approval=())})
    await serve_stdio(
        agent("boss", does="delegates", team=[worker]),
        add,
        *builtin_tools(folder, ["write"]),
        name="shop",
        in_process=model,
        deps=100,
        guardrails=[lambda call: "unlucky" if call["args"].get("a") == 13 else None],
        wait_for=(lambda request: Answer(request.id, request.args["path"] == "yes")) if mode == "asks" else None,
    )


if __name__ == "__main__":
    trio.run(serve, *sys.argv[1:])
