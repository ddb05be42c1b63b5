"""A set of tools, gathered from their sources."""

import importlib
import os
import warnings
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

import trio

from .._util._callbacks import logger
from .._util._either_loop import callable_from_asyncio, on_either_loop
from .._util._tasks import plain_nursery, protected_context
from .._values._errors import ConfigError
from .._values._results import ToolResult
from .._values._tool_context import ToolContext
from ._tool import Tool

if TYPE_CHECKING:
    from ._mcp._connection import Connection

StrPath = str | os.PathLike[str]


class Toolkit:
    """A set of tools with unique names. Create a toolkit with `create_toolkit` or `open_toolkit`.

    `problems` maps each thing that could not be loaded to the reason. The key is an MCP server's name, `server/tool`
    for one of a server's tools, or a skill's file.
    """

    def __init__(self) -> None:
        self.problems: dict[str, str] = {}
        self._tools: dict[str, Tool] = {}
        self._connections: list[Connection] = []

    def _add(self, tools: Iterable[Tool]) -> None:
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
        """Return all the tools, as a list."""
        return list(self)

    def get(self, name: str) -> Tool | None:
        """Return the tool with this name, or `None`."""
        return self._tools.get(name)

    @callable_from_asyncio
    async def execute(self, name: str, args: dict[str, Any], ctx: ToolContext | None = None) -> ToolResult:
        """Run the named tool directly, as `Tool.execute` does. An unknown name gives an error result."""
        if (tool := self.get(name)) is not None:
            return await tool.execute(args, ctx)
        await trio.lowlevel.checkpoint()
        return ToolResult(f"unknown tool {name!r}; the tools are: {', '.join(self._tools) or 'none'}", True)

    @callable_from_asyncio
    async def close(self) -> None:
        """Stop the MCP servers, if any, and wait until they are gone. Leaving `open_toolkit` does the same."""
        await trio.lowlevel.checkpoint()
        for connection in self._connections:
            connection.stop()
        for connection in self._connections:
            await connection.wait_stopped()


@callable_from_asyncio
async def create_toolkit(
    *,
    builtins: bool = False,
    extra_tools: Iterable[Tool] = (),
    skills_dir: StrPath | Iterable[StrPath] | None = None,
    mcp_config: None = None,
) -> Toolkit:
    """Create a toolkit from `extra_tools` and the skills in `skills_dir`. For MCP servers, use `open_toolkit`.

    With `builtins`, the toolkit includes the built-in tools for the current folder. Raises `ConfigError` if two tools
    have the same name. A broken skill is left out, with a warning.
    """
    if mcp_config is not None:
        raise ConfigError("create_toolkit cannot run MCP servers: use `async with open_toolkit(mcp_config=...)`")
    if not isinstance(builtins, bool):
        raise ConfigError("builtins is True or False; to choose, pass extra_tools=builtin_tools(root, names)")
    if not isinstance(extra_tools, Iterable):
        raise ConfigError(f"extra_tools takes a list of tools, not {extra_tools!r}")
    await trio.lowlevel.checkpoint()
    toolkit = Toolkit()
    if builtins:
        from ._builtins import builtin_tools

        toolkit._add(builtin_tools(os.getcwd()))
    if skills_dir is not None:
        from ._skills import skill_tools

        folders = [skills_dir] if isinstance(skills_dir, str | os.PathLike) else list(skills_dir)
        toolkit._add(await trio.to_thread.run_sync(skill_tools, folders, toolkit.problems))
    toolkit._add(extra_tools)
    _warn(toolkit.problems.values(), stacklevel=4)
    return toolkit


def open_toolkit(
    *,
    mcp_config: Mapping[str, Any] | StrPath | None = None,
    skills_dir: StrPath | Iterable[StrPath] | None = None,
    builtins: bool = False,
    extra_tools: Iterable[Tool] = (),
    startup_timeout_ms: float = 30_000,
) -> AbstractAsyncContextManager[Toolkit]:
    """Like `create_toolkit`, but as an `async with` block that also runs the MCP servers in `mcp_config`.

    `mcp_config` is a dict or the path of a file. Entering the block waits until each server has listed its tools or
    failed. A server that fails is left out, with a warning. However the block ends, no process or connection remains,
    and an exception propagates unwrapped. This works on trio and on asyncio.

    A server that dies is restarted at once by the next call. If it keeps dying, the delay doubles from 0.5 s to 30 s,
    and a call that would wait over a second gets an error result. The list of tools is that of the first start. A tool
    whose `_meta.ui.visibility` leaves out "model" is never offered.
    """
    return on_either_loop(partial(_open, mcp_config, skills_dir, builtins, extra_tools, startup_timeout_ms))


@protected_context
async def _open(
    mcp_config: Mapping[str, Any] | StrPath | None,
    skills_dir: StrPath | Iterable[StrPath] | None,
    builtins: bool,
    extra_tools: Iterable[Tool],
    startup_timeout_ms: float,
) -> AsyncIterator[Toolkit]:
    toolkit = await create_toolkit(builtins=builtins, extra_tools=extra_tools, skills_dir=skills_dir)
    if mcp_config is None:
        yield toolkit
        return
    if not (isinstance(startup_timeout_ms, int | float) and startup_timeout_ms > 0):
        raise ConfigError(f"startup_timeout_ms must be a positive number, not {startup_timeout_ms!r}")
    warned = set(toolkit.problems)
    from ._mcp._config import read_servers

    servers = read_servers(mcp_config, toolkit.problems)
    _warn(f"MCP server {server.name!r}: the key {key!r} is ignored" for server in servers for key in server.ignored)
    await _import_mcp()
    from ._mcp._connection import Connection

    connections = toolkit._connections
    async with plain_nursery() as nursery:
        try:
            connections.extend(Connection(server, toolkit.problems, nursery, startup_timeout_ms) for server in servers)
            for connection in connections:
                toolkit._add(await connection.tools(taken=set(toolkit._tools)))
            _warn(problem for key, problem in toolkit.problems.items() if key not in warned)
            yield toolkit
        finally:
            for connection in connections:
                connection.stop()


async def _import_mcp() -> None:
    try:
        await trio.to_thread.run_sync(importlib.import_module, "mcp")  # it takes a second
    except ImportError as error:
        raise ConfigError("MCP needs an extra: pip install 'toolnexus-trio[mcp]'") from error


def _warn(problems: Iterable[str], stacklevel: int = 5) -> None:
    for problem in problems:
        logger.warning("%s", problem)
        warnings.warn(problem, stacklevel=stacklevel)
