"""A team in TOML. Each mistake is reported with the file and the key."""

import contextlib
import copy
import os
import sys
import warnings
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs

from ... import ConfigError, Tool, Toolkit, a2a_tool, builtin_tools, compactor, define_tool, open_toolkit
from ...agents import Agent
from .._text import plain_key
from ._imports import import_object
from ._output import output_of
from ._schedules import Schedule, as_schedule
from ._values import as_budget, as_flag, as_llm, as_names, as_number, as_string, as_table, known, read_text, read_toml

COMPACTS_AT = 100_000  # tokens, where nothing says otherwise

_FOR_ALL_KEYS = ("sandbox", "compact")  # at the top of the file, these are the default for every agent
_AGENT_KEYS = (
    *("does", "soul", "soul_file", "model", "team", "background", "tools", "skills", "ask", "allow", "guardrails"),
    *(
        "handoffs",
        "on_input",
        "on_output",
        "budget",
        "output",
        "max_invalid_outputs",
        "reminders",
        "scripts",
        *_FOR_ALL_KEYS,
    ),
)
_SERVER_KEYS = ("command", "args", "env", "cwd", "url", "headers", "include_tools", "exclude_tools")
_REMOTE_KEYS = ("url", "description", "headers", "approval", "timeout_ms")


class _Located(ConfigError):
    """An error whose message already names the file and the key."""


@attrs.frozen(kw_only=True)
class _Member:
    """An agent, and what it gets once the servers run."""

    agent: Agent[Any]
    team: list[str]
    handoffs: list[str]
    servers: list[str]
    skills: list[Path]
    ask: list[str]
    allow: list[str]
    compacts_at: int | None


class TeamFile:
    """A team file. The constructor reads and checks the file, and imports what it names. Raises `ConfigError`."""

    def __init__(self, path: Path, *, always_sandbox: bool, attended: bool) -> None:
        self._path, self._always_sandbox, self._attended = path, always_sandbox, attended
        with self._at(""):
            top = as_table(read_toml(path), ("entry", "llm", "mcp", "a2a", "agents", "schedules", *_FOR_ALL_KEYS))
        with self._at("llm"):
            self.llm = as_llm(top.get("llm", {}))
        with self._at("sandbox"):
            self._for_all: dict[str, Any] = {"sandbox": as_flag(top.get("sandbox", False))}
        with self._at("compact"):
            self._for_all["compact"] = _compaction(top.get("compact", True))
        self._builtins = {tool.name: tool for tool in builtin_tools(os.getcwd())}
        self._servers: dict[str, dict[str, Any]] = {}
        with self._at("mcp"):
            for name, table in as_table(top.get("mcp", {})).items():
                self._servers[name] = self._server(name, table)
        self._remotes: dict[str, Tool] = {}
        with self._at("a2a"):
            for name, table in as_table(top.get("a2a", {})).items():
                self._remotes[name] = self._remote(name, table)
        self._members: dict[str, _Member] = {}
        with self._at("entry"):
            entry = as_string(top["entry"]).strip() if "entry" in top else None
        with self._at("agents"):
            tables = as_table(top.get("agents", {}))
            if not tables and ":" not in (entry or ""):
                raise ConfigError('no agent is defined: add one, as in [agents.lead] with does = "..."')
        for name, table in tables.items():
            with self._at(f"agents.{name}"):
                self._members[name] = self._member(name, as_table(table, _AGENT_KEYS))
        for name, member in self._members.items():
            with self._at(f"agents.{name}.team"):
                member.agent.team = [self._agent_or_import(each) for each in member.team]
            with self._at(f"agents.{name}.handoffs"):
                member.agent.handoffs = [self._agent(each) for each in member.handoffs]
        with self._at("entry"):
            if entry is None and len(tables) > 1:
                raise ConfigError(f'say at the top which agent gets the prompt, as in entry = "{next(iter(tables))}"')
            self._entry = next(iter(tables)) if entry is None else entry
            self._first = self._agent_or_import(self._entry)
            is_imported = self._is_import(self._entry)
            if is_imported and (unused := [key for key in top if key not in ("entry", "llm", "schedules")]):
                raise ConfigError(f"{entry} brings its own team and tools, so {unused[0]} would have no effect")
        with self._at("schedules"):
            if not isinstance(schedules := top.get("schedules", []), list):
                raise ConfigError("write each schedule under a heading [[schedules]], with two pairs of brackets")
        self.schedules: list[Schedule] = []
        for number, table in enumerate(schedules, 1):
            with self._at(where := f"schedule {number}"):
                self.schedules.append(as_schedule(table, f"{path}: {where}"))
        self.compacts_at = None if is_imported else self._members[self._first.name].compacts_at
        self.ask_before_bash = frozenset(
            name for name, each in self._members.items() if "bash" in map(plain_key, each.ask)
        )

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Agent[Any]]:
        """Start the servers that agents name, and give the entry agent. One that fails to start is an error."""
        async with contextlib.AsyncExitStack() as stack:

            async def gather(key: str, server: str | None = None, **source: Any) -> Toolkit:
                with self._at(key), warnings.catch_warnings(action="ignore"):  # the same news as `problems`
                    toolkit = await stack.enter_async_context(open_toolkit(**source))
                    # A server that runs, and has only left out some of its tools, is still of use.
                    if toolkit.problems and (server is None or server in toolkit.problems):
                        raise ConfigError("; ".join(toolkit.problems.values()))
                for problem in toolkit.problems.values():
                    warnings.warn(f"{self._path}: {key}: {problem}", stacklevel=1)
                return toolkit

            servers: dict[str, Toolkit] = {}
            agents = {name: copy.copy(member.agent) for name, member in self._members.items()}
            for name, member in self._members.items():
                tools = list(member.agent.uses["tools"])
                for server in member.servers:
                    if server not in servers:
                        config = {"mcpServers": {server: self._servers[server]}}
                        servers[server] = await gather(f"mcp.{server}", server, mcp_config=config)
                    tools += servers[server]
                if member.skills:
                    tools += await gather(f"agents.{name}.skills", skills_dir=member.skills)
                sources = {server: servers[server].tools() for server in member.servers}
                agents[name].uses = {"tools": self._gated(name, tools, sources)}
                mates = zip(member.team, member.agent.team, strict=True)
                agents[name].team = [each if self._is_import(given) else agents[each.name] for given, each in mates]
                agents[name].handoffs = [agents[each.name] for each in member.agent.handoffs]
            first = self._first if self._is_import(self._entry) else agents[self._first.name]
            with self._at("agents"):
                first.registry()
            yield first

    @contextlib.contextmanager
    def _at(self, key: str) -> Iterator[None]:
        try:
            yield
        except _Located:
            raise
        except ConfigError as error:
            raise _Located(": ".join(filter(None, [str(self._path), key, str(error)]))) from None

    def _agent(self, name: str) -> Agent[Any]:
        return self._members[known("agent", name, self._members)].agent

    def _is_import(self, name: str) -> bool:
        return ":" in name and name not in self._members

    def _agent_or_import(self, name: str) -> Agent[Any]:
        """An agent of the file, or as `module:attr` one that only code can define, such as a workflow."""
        found = import_object(name, self._path.parent) if self._is_import(name) else self._agent(name)
        if not isinstance(found, Agent):
            raise ConfigError(f"{name} is a {type(found).__name__}, not an agent or a workflow")
        return found

    def _server(self, name: str, table: Any) -> dict[str, Any]:
        with self._at(f"mcp.{name}"):
            if name in self._builtins:
                raise ConfigError("a built-in tool has this name: rename the server")
            server = as_table(table, _SERVER_KEYS)
            if "command" in server:
                server["cwd"] = self._beside(as_string(server.get("cwd", ".")))
            return server

    def _remote(self, name: str, table: Any) -> Tool:
        with self._at(f"a2a.{name}"):
            if name in self._builtins or name in self._servers:
                raise ConfigError("a built-in tool or an MCP server has this name: rename the remote agent")
            remote = {key: as_number(each) for key, each in as_table(table, _REMOTE_KEYS).items()}
            if "url" not in remote:
                raise ConfigError('the key url is missing: give its address, as in url = "https://example.com"')
            approval = as_flag(remote.pop("approval", False))
            return a2a_tool(as_string(remote.pop("url")).strip(), name=name, approval=approval, **remote)

    def _beside(self, path: str) -> Path:
        return self._path.parent / os.path.expanduser(path.strip())

    def _member(self, name: str, table: dict[str, Any]) -> _Member:
        readers: dict[str, Callable[[Any], Any]] = {
            **dict.fromkeys(("does", "soul"), as_string),
            **dict.fromkeys(("team", "handoffs", "ask", "allow"), as_names),
            "soul_file": lambda value: read_text(self._beside(as_string(value)), named=True),
            "model": lambda value: value.strip() if isinstance(value, str) else as_llm(value),
            **dict.fromkeys(("background", "reminders", "scripts", "sandbox"), as_flag),
            "budget": as_budget,
            "compact": _compaction,
            "output": lambda value: output_of(value, self._path.parent),
            "max_invalid_outputs": as_number,
            "tools": lambda value: [tool for each in as_names(value) for tool in self._tools(each)],
            "skills": lambda value: [self._beside(each) for each in as_names(value)],
            **dict.fromkeys(("guardrails", "on_input", "on_output"), self._functions),
        }
        read = dict(self._for_all)
        for key, value in table.items():
            with self._at(f"agents.{name}.{key}"):
                read[key] = readers[key](value)
        if "does" not in read:
            raise ConfigError('the key does is missing: say what the agent is for, as in does = "reads files"')
        tools = read.get("tools", [])
        if read["sandbox"] or self._always_sandbox:
            names = [tool.name for tool in self._builtins.values() if tool in tools]
            with self._at(f"agents.{name}.sandbox"):
                confined = {self._builtins[each.name]: each for each in builtin_tools(os.getcwd(), names, sandbox=True)}
            tools = [confined.get(tool, tool) for tool in tools]
        agent: Agent[Any] = Agent(
            name,
            uses={"tools": [tool for tool in tools if isinstance(tool, Tool)]},
            soul=read.get("soul_file", read.get("soul")),
            does=read["does"],
            model=read.get("model"),
            budget=read.get("budget"),
            guardrails=read.get("guardrails"),
            on_input=read.get("on_input"),
            on_output=read.get("on_output"),
            hooks=_compacting_hooks(read["compact"]),
            background=read.get("background", False),
            reminders=read.get("reminders", False),
            scripts=read.get("scripts", False),
            output=read.get("output"),
            max_invalid_outputs=read.get("max_invalid_outputs"),
        )
        lists = {key: read.get(key, []) for key in ("team", "handoffs", "skills", "ask", "allow")}
        servers = [tool for tool in tools if isinstance(tool, str)]
        return _Member(agent=agent, servers=servers, compacts_at=read["compact"], **lists)

    def _functions(self, names: Any) -> list[Any]:
        return [import_object(each, self._path.parent) for each in as_names(names)]

    def _tools(self, name: str) -> Iterable[Tool | str]:
        """The tools that a name stands for. An MCP server's name stays a name until the server runs."""
        if ":" not in name:
            name = known("tool or MCP server", name, [*self._builtins, *self._servers, *self._remotes])
            return [(self._builtins | self._remotes).get(name, name)]
        found = import_object(name, self._path.parent)
        return [_as_tool(name, each) for each in (found if isinstance(found, list | tuple | Toolkit) else [found])]

    def _gated(self, name: str, tools: list[Tool], servers: dict[str, list[Tool]]) -> list[Tool]:
        """Apply `ask` and `allow`, on copies: another agent may have the same tool."""
        groups = {tool.name: [tool] for tool in tools} | servers
        member = self._members[name]
        approval = {tool.name: True for tool in tools if self._attended and _may_change_things(tool)}
        for key, names in (("allow", member.allow), ("ask", member.ask)):
            with self._at(f"agents.{name}.{key}"):
                for each in names:
                    approval |= {tool.name: key == "ask" for tool in groups[known("tool", each, groups)]}
        tools = [copy.copy(tool) if tool.name in approval else tool for tool in tools]
        for tool in tools:
            tool.approval = approval.get(tool.name, tool.approval)
        return tools


def _may_change_things(tool: Tool) -> bool:
    return tool.source == "mcp" and getattr(tool, "annotations", {}).get("readOnlyHint") is not True


def _compaction(value: Any) -> int | None:
    """`compact` is true, false, or the tokens that a transcript may have."""
    size = as_number(value)
    if isinstance(size, int) and not isinstance(size, bool):
        compactor(max_tokens=size)  # which checks it
        return size
    if str(size).strip().lower() not in ("true", "false"):
        raise ConfigError("expected true, false or a whole number of tokens")
    return COMPACTS_AT if as_flag(size) else None


def _compacting_hooks(max_tokens: int | None) -> dict[str, Any]:
    compact = compactor(max_tokens=max_tokens or sys.maxsize, summarize=True)

    async def at_no_size(event: dict[str, Any]) -> dict[str, Any] | None:
        """A conversation's own compactor steps in only where this one does not run: when the window is full."""
        return None if event.get("too_long") else await compact(event)

    return {"before_llm": compact if max_tokens else at_no_size}


def _as_tool(name: str, found: Any) -> Tool:
    if isinstance(found, Tool):
        return found
    if isinstance(found, Agent):
        return found.as_tool()
    if not callable(found):
        raise ConfigError(f"{name} is a {type(found).__name__}, not a tool, a function, an agent or a list of them")
    return define_tool(found)
