"""Agents and tools as an MCP server. Needs the `mcp` extra."""

from collections.abc import AsyncIterator
from typing import Any, Unpack

import trio

from .. import ConfigError, Tool, ToolResult, create_toolkit
from ..agents import Agent, Flow, RunOptions, StepFailed, workflow

try:
    from mcp import types
    from mcp.server import Server
    from mcp.server.stdio import stdio_server
except ImportError as error:
    raise ImportError("toolnexus.integrations.mcp needs an extra: pip install 'toolnexus-trio[mcp]'") from error

__all__ = ["serve_stdio"]

_FOR_TOOLS = ("guardrails", "wait_for", "deps", "max_tool_output_chars")


async def serve_stdio(*served: Agent[Any] | Tool, name: str = "toolnexus", **options: Unpack[RunOptions]) -> None:
    """Serve agents and tools over MCP on standard input and output, until the client closes standard input.

    Meanwhile, anything that the program prints goes to standard error. Each call of an agent is a separate run with
    `options`. Calls of a tool go through `guardrails` and `wait_for`, as they would for an agent, so a call that needs
    an approval does not run without one.

    All of a call's work stops if the client cancels the call or disconnects, or if this function is cancelled.
    """
    if not trio.lowlevel.in_trio_task():
        raise ConfigError("serve_stdio needs trio: start the program with trio.run")
    if not served:
        raise ConfigError("serve_stdio needs at least one agent or tool")
    if options.get("run_id") is not None:
        raise ConfigError("serve_stdio takes no run_id, since each call is a run of its own")
    Agent("check", does="").as_tool(**options)  # refuses bad options now, even if only tools are served
    toolkit = await create_toolkit(extra_tools=[s.as_tool(**options) if isinstance(s, Agent) else s for s in served])
    plain = {tool.name: tool for tool in served if isinstance(tool, Tool)}
    gates = {key: value for key, value in options.items() if key in _FOR_TOOLS}

    async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=[
                types.Tool(name=t.name, description=t.description, input_schema={"type": "object", **t.input_schema})
                for t in toolkit
            ]
        )

    async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        if params.name in plain:
            result = await _through_gates(plain[params.name], params.arguments or {}, gates)
        else:
            result = await toolkit.execute(params.name, params.arguments or {})
        return types.CallToolResult(content=[types.TextContent(text=result.output)], is_error=result.is_error)

    server = Server(name, on_list_tools=list_tools, on_call_tool=call_tool)
    lines: Any = _Input()
    async with stdio_server(stdin=lines) as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


class _Input:
    """The lines of standard input. The reader in `mcp` cannot be cancelled, so Ctrl-C would wait for a line."""

    def __init__(self) -> None:
        self._file = open(0, encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115

    def __aiter__(self) -> AsyncIterator[str]:
        return self

    async def __anext__(self) -> str:
        if line := await trio.to_thread.run_sync(self._file.readline, abandon_on_cancel=True):
            return line
        raise StopAsyncIteration


async def _through_gates(tool: Tool, args: dict[str, Any], gates: dict[str, Any]) -> ToolResult:
    """Run a tool with guardrails and approvals, which `Tool.execute` skips."""
    # A plain `Tool` gives its output as a model would read it, where `flow.call` would convert a function's value.
    as_text = Tool(tool.name, tool.description, tool.input_schema, tool.source, tool.execute, approval=tool.approval)

    @workflow(name="mcp")
    async def call(flow: Flow) -> tuple[str, bool]:
        try:
            return await flow.call(as_text, **args), False
        except StepFailed as failure:
            return failure.result.output, True

    result = await call.run("", **gates)
    if result.requests:
        kind = result.requests[0].kind
        return ToolResult(f"{tool.name} needs an answer ({kind}), and this server has nobody to ask", True)
    return ToolResult(*result.output) if result.output else ToolResult(result.text, True)
