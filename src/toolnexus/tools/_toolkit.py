"""A set of tools, gathered from their sources."""

from collections.abc import Iterable, Iterator
from typing import Any

import trio

from .._base._callbacks import one_shot
from .._base._context import ToolContext
from .._base._errors import ConfigError
from .._base._results import ToolResult
from ._tool import Tool


class Toolkit:
    """Tools by name. `create_toolkit` and `open_toolkit` make one."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self._tools: dict[str, Tool] = {}
        for tool in tools:
            if not isinstance(tool, Tool):
                raise ConfigError(f"{tool!r} is not a Tool: use define_tool(function) or agent.as_tool()")
            first = self._tools.setdefault(tool.name, tool)
            if first is not tool:
                raise ConfigError(f"two tools are named {tool.name!r} (from {first.source} and {tool.source})")

    def __repr__(self) -> str:
        return f"<Toolkit {', '.join(self._tools)}>"

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools.values())

    def tools(self) -> list[Tool]:
        return list(self)

    def get(self, name: str) -> Tool | None:
        return self._tools.get(name)

    @one_shot
    async def execute(self, name: str, args: dict[str, Any], ctx: ToolContext | None = None) -> ToolResult:
        """Run a tool for the host, as `Tool.execute` does. An unknown name gives an error result."""
        if (tool := self.get(name)) is not None:
            return await tool.execute(args, ctx)
        await trio.lowlevel.checkpoint()
        return ToolResult(f"unknown tool {name!r}; the tools are: {', '.join(self._tools) or 'none'}", True)

    @one_shot
    async def close(self) -> None:
        """Release what the toolkit holds."""
        await trio.lowlevel.checkpoint()


@one_shot
async def create_toolkit(*, builtins: bool = False, extra_tools: Iterable[Tool] = ()) -> Toolkit:
    """Gather tools. Two with one name raise `ConfigError`."""
    await trio.lowlevel.checkpoint()
    return Toolkit(extra_tools)
