"""A lead that writes the scripts that it is given, for the tests of scripts."""

import os
import re
from pathlib import Path

from support.workflow_kit import USAGE, Model, reader, writer

from toolnexus.agents import agent
from toolnexus.testing import ScriptedModel, tool_call


def lead(*tools, team=(reader, writer), **options):
    return agent("lead", does="Leads.", model="lead", team=team, uses={"tools": tools}, scripts=True, **options)


class Author(Model):
    """The lead runs each script in turn, and then answers with the last one's result. A list is one reply's calls."""

    def __init__(self, *scripts, **options):
        super().__init__(**options)
        steps = [tool_call("run_script", code=each) if isinstance(each, str) else each for each in scripts]
        self.lead = ScriptedModel([*steps, lambda request: request["messages"][-1]["content"]])

    async def __call__(self, request):
        if request["model"] == "lead":
            return await self.lead(request)
        if request["model"] == "user":  # it calls its one tool, with its prompt as the amount
            if request["messages"][-1]["role"] == "tool":
                return {"content": f"used {request['messages'][-1]['content']}", "usage": USAGE}
            call = tool_call(request["tools"][0]["function"]["name"], amount=int(request["messages"][-1]["content"]))
            return {"tool_calls": [{"id": "c", **call}], "usage": USAGE}
        return await super().__call__(request)


def user_of(tool):
    return agent("user", does="Uses a tool.", model="user", uses={"tools": [tool]})


async def output_of(code, *tools, **options):
    return (await lead(*tools).run("go", in_process=Author(code), **options)).text


def workers(parent=None):
    """The ids of a process's Monty workers, dead ones that nobody has waited for included. Linux only."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            pid, name, above = re.match(r"(\d+) \((.*)\) \S (\d+)", path.read_text()).groups()
        except (OSError, AttributeError):
            continue
        if name == "monty" and int(above) == (parent or os.getpid()):
            found.append(int(pid))
    return found
