"""A lead that has 300 reviews sorted by writing one script, and reads none of them: `python examples/script.py`.

It needs the extra `scripts`. Scripted replies stand in for the model unless TOOLNEXUS_MODEL names one.
"""

import dataclasses
import os
import sys
from typing import Literal

import trio

from toolnexus import define_tool
from toolnexus.agents import Budget, agent
from toolnexus.testing import ScriptedModel, tool_call


@dataclasses.dataclass
class Review:
    topic: Literal["delivery", "price", "quality"]


@define_tool
def reviews() -> str:
    """Get the customers' reviews, one on each line."""
    return "\n".join(["It came a week late.", "Far too dear.", "It broke on the first day."] * 100)


sorter = agent("sorter", does="gives the topic of one review", output=Review)
lead = agent("lead", does="studies reviews", team=[sorter], uses={"tools": [reviews]}, scripts=True)

CODE = """\
found = await asyncio.gather(*[sorter(line) for line in (await reviews()).splitlines()])
f"Of {len(found)} reviews, {[each['topic'] for each in found].count('delivery')} are about delivery."
"""


def pretend(request):
    said = request["messages"][-1]["content"]
    if said.endswith("?"):
        return tool_call("run_script", code=CODE)
    return tool_call("final_result", topic="delivery" if "late" in said else "price" if "dear" in said else "quality")


async def main():
    stand_in = ScriptedModel([pretend, lambda request: request["messages"][-1]["content"]])
    model = {} if os.environ.get("TOOLNEXUS_MODEL") else {"in_process": stand_in}
    budget = Budget(max_tokens=500_000)  # with no cap on spending, a script may start only 200 agents
    async with lead.stream("How many reviews are about delivery?", budget=budget, **model) as events:
        async for event in events:
            if event.type == "tool_call" and event.name == "run_script":
                print(event.args.get("code"), file=sys.stderr)
    print(events.result.text)


if __name__ == "__main__":
    trio.run(main)
