"""Builds a registry: turns `Agent` objects, which users may still change, into definitions for the runtime."""

import importlib.util
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .._definitions._definition import FINAL_RESULT, HANDOFF, AgentDef, check_functions, check_hooks
from .._values._budget import check_budget
from .._values._errors import ConfigError
from .._values._text import encodable
from ..tools import Tool
from ._background import BACKGROUND_TOOLS, background_tools
from ._tools import TaskTool

_Agent = Any  # an `Agent`, whose module imports this one


def build_registry(first: _Agent) -> dict[str, AgentDef]:
    registry = {first.name: _define(first)}
    agents = [first]

    def definitions_of(members: Iterable[_Agent]) -> dict[str, AgentDef]:
        for member in members:
            if member.name not in registry:
                registry[member.name] = _define(member)
                agents.append(member)
            elif registry[member.name].source is not member:
                raise ConfigError(f"two different agents are named {member.name!r}: rename one")
        return {member.name: registry[member.name] for member in members}

    for agent in agents:  # it grows as members are found
        definition = registry[agent.name]
        if agent.team:
            definition.team = definitions_of(agent.team)
            definition.tools["task"] = TaskTool(definition.team)
            if agent.background:
                definition.tools |= background_tools(definition.team)
        elif agent.background:
            raise ConfigError(f"agent {agent.name!r} has background=True and no team, so it could start nothing")
        if agent.handoffs:
            definition.handoffs = definitions_of(agent.handoffs)
            _add_handoff_tool(definition)
        if agent.scripts:
            from ._scripts import ScriptTool

            definition.tools["run_script"] = ScriptTool(definition)
    return registry


def _add_handoff_tool(definition: AgentDef) -> None:
    from ..tools._handoff import HandoffTool

    if definition.name in definition.handoffs:
        raise ConfigError(f"agent {definition.name!r} cannot hand off to itself: take it out of its handoffs")
    for each in (definition, *definition.handoffs.values()):  # a target gets the tool too, to hand back
        if each.body:
            raise ConfigError(f"{each.name!r} is a workflow, which cannot take over a conversation: put it in a team")
        if HANDOFF in each.tools and not isinstance(each.tools[HANDOFF], HandoffTool):
            raise ConfigError(f"agent {each.name!r} takes part in handoffs, so the tool name {HANDOFF!r} is taken")
    definition.tools[HANDOFF] = HandoffTool({name: each.does for name, each in definition.handoffs.items()})


def tools_by_name(agent: _Agent) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    given = agent.uses.get("tools") or ()
    if not isinstance(given, list) and not isinstance(given, Iterable):
        raise ConfigError(f"agent {agent.name!r}: uses['tools'] must be a list of tools, such as toolkit.tools()")
    for tool in given:
        if not isinstance(tool, Tool):
            raise ConfigError(f"agent {agent.name!r}: {tool!r} is not a Tool; use define_tool, or an agent's as_tool")
        if tool.name in tools:
            raise ConfigError(f"agent {agent.name!r} has two tools named {tool.name!r}: rename one")
        tools[tool.name] = tool
    if agent.team and "task" in tools:
        raise ConfigError(f"agent {agent.name!r} has a team, so the tool name 'task' is taken: rename your tool")
    if agent.background and (taken := tools.keys() & BACKGROUND_TOOLS):
        raise ConfigError(f"agent {agent.name!r} has background=True, so the tool name {taken.pop()!r} is taken")
    if agent.scripts and "run_script" in tools:
        raise ConfigError(f"agent {agent.name!r} has scripts=True, so the tool name 'run_script' is taken")
    if agent.scripts and not importlib.util.find_spec("pydantic_monty"):
        raise ConfigError(
            f"agent {agent.name!r} has scripts, which need an extra: pip install 'toolnexus-trio[scripts]'"
        )
    if agent.reminders:
        from ._reminders import reminder_tools

        if taken := tools.keys() & reminder_tools():
            raise ConfigError(f"agent {agent.name!r} has reminders=True, so the tool name {taken.pop()!r} is taken")
        tools |= reminder_tools()
    if agent.output is not None and FINAL_RESULT in tools:
        raise ConfigError(f"agent {agent.name!r} has an output, so the tool name {FINAL_RESULT!r} is taken")
    return tools


def _define(agent: _Agent) -> AgentDef:
    soul = _read_soul(agent) if agent.soul_file else agent.soul
    return AgentDef(
        agent.name,
        agent.does,
        None if callable(soul) else soul and encodable(soul),
        None if agent.model in ("inherit", "") else agent.model,
        check_budget(agent.budget),
        {},
        tools_by_name(agent),
        check_hooks(agent.hooks),
        check_functions("guardrails", agent.guardrails) if agent.guardrails else (),
        agent.completion,
        agent._output_type,
        agent.wait_for,
        agent.on_spawn,
        agent.on_close,
        agent.on_metric,
        agent,
        agent.background,
        agent.max_invalid_outputs,
        soul if callable(soul) else None,
        check_functions("on_input", agent.on_input) if agent.on_input else (),
        check_functions("on_output", agent.on_output) if agent.on_output else (),
        agent._body,
    )


def _read_soul(agent: _Agent) -> Any:
    assert agent.soul_file
    try:
        return Path(agent.soul_file).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        problem = f"agent {agent.name!r}: soul_file {str(agent.soul_file)!r} cannot be read as UTF-8 text ({error})"
        if agent.soul is None:
            raise ConfigError(problem) from None
        warnings.warn(f"{problem}; its soul is used", stacklevel=5)
        return agent.soul
