"""The tool of an agent with `scripts=True`, as its model sees it. `_bodies/script` runs the scripts."""

from typing import Any

from .._bodies.script._body import MAX_AGENTS, ScriptBody
from .._bodies.script._functions import functions_of
from .._definitions._definition import AgentDef
from .._definitions._options import NO_OPTIONS
from .._values._budget import NO_BUDGET
from .._values._results import ToolResult
from .._values._tool_context import ToolContext
from ._tools import DelegatingTool

_ABOUT = """\
Run a Python script that calls your agents and tools. Use it for many similar calls, or to filter and combine their \
results without reading them all. You get only what it prints and the value of its last line.

Its functions, which must be awaited, and raise RuntimeError if they fail:
{functions}
{example}
- asyncio.gather over a list comprehension runs calls at once. One uncaught error ends the script and stops the \
other calls.
- If a script fails, mend it and run it again: agents' finished answers to the same prompts come back at no cost, but \
tools run again. No variable is kept between scripts.
- It is a subset of Python. It can import json, re, math, collections, itertools, functools, statistics, csv, datetime \
and random. Of asyncio it has only gather (with no return_exceptions) and sleep. It has no open(), network or \
environment, and its clock stands still.
- Unless the user has capped the spending, it may start {most} agents."""

_EXAMPLE = """
Example:
async def one(item):
    try:
        return await {name}(f"Look into {{item}}.")
    except RuntimeError as error:
        print(item, error)

items = ["first", "second"]
answers = await asyncio.gather(*[one(item) for item in items])
dict(zip(items, answers))
"""

_CODE = {"type": "string", "description": "Python source, with await at the top level."}


class ScriptTool(DelegatingTool):
    """Delegates to a handle named "script", whose prompt is the code."""

    _in_scripts = False

    def __init__(self, author: AgentDef) -> None:
        super().__init__("run_script", _describe(author), {"code": _CODE}, self._start)
        self._definition = AgentDef("script", "", None, None, NO_BUDGET, {}, author.tools, body=ScriptBody())
        self._definition.is_proxy = True

    async def _start(self, prepared: dict[str, Any], ctx: ToolContext) -> ToolResult:
        if ctx._delegator is None:
            return ToolResult("run_script runs only inside its agent's turn", True)
        return await ctx._delegator.delegate(self._definition, prepared["code"], NO_OPTIONS)


def _describe(author: AgentDef) -> str:
    functions = functions_of(author, author.tools).values()
    lines = [
        f"{each.signature(shows_shape=True)}  # "
        + (f"an agent: {' '.join(each.member.does.split())}" if each.member else f"your tool {each.tool.name}")
        for each in functions
    ]
    example = next((_EXAMPLE.format(name=each.name) for each in functions if each.member), "")
    return _ABOUT.format(functions="\n".join(lines) or "(none)", example=example, most=MAX_AGENTS)
