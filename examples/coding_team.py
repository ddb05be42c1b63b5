"""A coding team: a coordinator, an explorer that can only read, and an editor whose writes need your approval.

    python examples/coding_team.py FOLDER "Rename the function total to subtotal"

It needs a model: set TOOLNEXUS_MODEL, with the provider's key or base URL.
"""

import json
import sys

import trio

from toolnexus import Answer, Request, ToolnexusError, builtin_tools, compactor
from toolnexus.agents import Agent, Budget, agent


def coding_team(folder: str) -> Agent:
    explorer = agent(
        "explorer",
        does="finds and explains code, and changes nothing",
        soul="Search and read until you can answer. Give the file and the line for each fact.",
        uses={"tools": builtin_tools(folder, ["glob", "grep", "read"])},
    )
    editor = agent(
        "editor",
        does="makes one change that is described exactly",
        soul="Read a file before you edit it. If an edit is declined, stop and say so.",
        uses={"tools": builtin_tools(folder, ["read", "edit", "write"])},
    )
    return agent(
        "coordinator",
        does="changes code on request",
        soul="Have the explorer find the places, then have the editor change them. Report what was changed.",
        team=[explorer, editor],
        budget=Budget(max_tokens=500_000, max_tool_calls=100),
    )


async def main(folder: str, task: str) -> int | str:
    terminal = trio.Lock()  # several edits may ask at once

    async def ask(request: Request) -> Answer:
        # As JSON, so that nothing in the arguments can move the cursor and hide the rest.
        question = f"{request.tool} {json.dumps(request.args, indent=2)}\nAllow? [y/N] "
        async with terminal:
            reply = await trio.to_thread.run_sync(input, question, abandon_on_cancel=True)
        return Answer(request.id, ok=reply.strip().lower() in ("y", "yes"))

    try:
        result = await coding_team(folder).run(
            task, wait_for=ask, hooks={"before_llm": compactor(max_tokens=50_000, summarize=True)}
        )
    except ToolnexusError as error:
        return str(error)
    print("".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in result.text))
    return int(result.is_error)


if __name__ == "__main__":
    sys.exit(trio.run(main, *sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
