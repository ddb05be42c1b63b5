"""An agent's recipe: a digest of all that shapes its answers.

That is its soul, its model with the request parameters, its output's schema, its tools as the model is told of them,
the names of its checks, and the recipes of the agents that it can delegate or hand off to.
Addresses, keys, prices, retries, fallbacks and limits are left out: they decide whether there is an answer, and not
what it says. So are deps, and code such as a hook or a tool's body. Of a soul that is a function, its strings count.

Stored answers are found by this digest. Whatever changes it for an unchanged agent makes users pay for them again.
"""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from ..models import LLM
from ..tools import Tool
from ._definition import AgentDef, Callback

_HOSTED_TOOL_LISTS = ("tools", "mcp_servers")  # request parameters whose entries can hold a key
_KEY_FIELDS = ("authorization", "authorization_token", "headers")


def recipe(definition: AgentDef, llm: LLM | None = None) -> str:
    """32 hexadecimal digits, the same in every process. `llm` is the runtime's, which an agent may inherit."""
    agents = [(definition, llm)]

    def place_of(member: AgentDef, inherited: LLM | None) -> int:
        """Agents refer to each other by their place in `agents`, so a team may have cycles."""
        if member.body:  # its definition is made anew each time that a function names it
            member = next((known for known, _ in agents if known.body is member.body), member)
        if (member, inherited) not in agents:
            agents.append((member, inherited))
        return agents.index((member, inherited))

    described = []
    for agent, inherited in agents:  # it grows as members are found
        if agent.body:
            parts = [_describe_ingredient(each, inherited, place_of) for each in agent.body.ingredients()]
            described.append([agent.output and _unordered(agent.output.schema), [part for part in parts if part]])
            continue
        team = {name: [member.does, place_of(member, inherited)] for name, member in sorted(agent.team.items())}
        tools = {}
        for name, tool in sorted(agent.tools.items()):
            tools[name] = describe_tool(tool)
            if member := getattr(tool, "_definition", None):  # from `as_tool`
                options = getattr(tool, "_options", None)
                own = options.get("llm") if isinstance(options, Mapping) else None
                tools[name] += [member.does, place_of(member, own or inherited)]
        output = agent.output and _unordered(agent.output.schema)
        described.append([agent.soul or "", _describe_model(agent, inherited), output, tools, team])
        rarer = {
            "handoffs": {name: [each.does, place_of(each, inherited)] for name, each in sorted(agent.handoffs.items())},
            "on_input": list(map(_name_of, agent.on_input)),
            "on_output": list(map(_name_of, agent.on_output)),
            "soul": agent.soul_for and [_name_of(agent.soul_for), *_strings_in(agent.soul_for)],
        }
        described[-1] += [[key, value] for key, value in rarer.items() if value]
    return hashlib.sha256(json.dumps(msgspec.to_builtins(described), sort_keys=True).encode()).hexdigest()[:32]


def _name_of(function: Callback) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _strings_in(function: Callback) -> list[str]:
    constants = function.__code__.co_consts if hasattr(function, "__code__") else ()
    return sorted(each for each in constants if isinstance(each, str) and each != function.__doc__)


def _describe_ingredient(it: Any, llm: LLM | None, place_of: Callable[[AgentDef, LLM | None], int]) -> Any:
    """Of what a workflow's code names, only texts, tools and agents count."""
    if isinstance(it, str):
        return it
    if isinstance(it, Tool):
        return [it.name, describe_tool(it)]
    return [place_of(it, llm)] if isinstance(it, AgentDef) else None


def _describe_model(agent: AgentDef, inherited: LLM | None) -> list[Any]:
    llm, name = (agent.model, None) if isinstance(agent.model, LLM) else (inherited, agent.model)
    name = name or (llm and llm.model) or os.environ.get("TOOLNEXUS_MODEL", "").strip()
    params = dict(llm.request_params) if llm else {}
    for key in _HOSTED_TOOL_LISTS:
        if isinstance(params.get(key), list):
            params[key] = [_without_keys(entry) for entry in params[key]]
    return [name, params]


def _without_keys(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    return {name: value for name, value in entry.items() if name not in _KEY_FIELDS}


def describe_tool(tool: Tool) -> list[Any]:
    """The wording of our own tools is left out, so that an upgrade which improves it costs nobody their answers."""
    if tool.source in ("builtin", "agent"):
        return []
    return [tool.description, _unordered(tool.input_schema)]


def _unordered(schema: Any) -> Any:
    """The schema with its `required` lists sorted, since fields in another order are the same fields."""
    if isinstance(schema, list):
        return [_unordered(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: sorted(value, key=str) if key == "required" and isinstance(value, list) else _unordered(value)
        for key, value in schema.items()
    }
