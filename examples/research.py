"""A research pipeline as a workflow: plan, research each question, verify each, and write.

python examples/research.py "tides"                        # kill it at any moment, and the same command carries on
python examples/research.py "tides" --run two --reuse one  # after an edit, pay only for the steps that it changes

A function stands in for the model unless TOOLNEXUS_MODEL names one.
"""

import argparse
import dataclasses
import os
import random
import sys
from typing import Literal

import trio

from toolnexus import ToolnexusError
from toolnexus.agents import Budget, Flow, agent, workflow
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, tool_call


@dataclasses.dataclass
class Plan:
    questions: list[str]


@dataclasses.dataclass
class Check:
    verdict: Literal["holds", "doubtful"]


each = Budget(max_turns=4, max_wall_ms=120_000)  # so that no question can hang
planner = agent("planner", does="splits a topic", soul="List up to 20 questions that cover the topic.", output=Plan)
researcher = agent("researcher", does="answers a question", soul="Answer in one sentence.", budget=each)
checker = agent("checker", does="checks a claim", soul="Say whether the claim holds.", output=Check, budget=each)
writer = agent("writer", does="writes a report", soul="Write a short report from the findings.")


async def verified(flow: Flow, question: str) -> str | None:
    claim = (await flow.run(researcher, f"Question: {question}")).text
    check = await flow.run(checker, f"Claim: {claim}")
    flow.progress(f"{question} {check.output.verdict}")
    return claim if check.output.verdict == "holds" else None


@workflow
async def report(flow: Flow, topic: str) -> str:
    """Researches a topic."""
    plan = await flow.run(planner, f"Topic: {topic}")
    claims = await flow.map(verified, plan.output.questions, concurrency=5)
    return (await flow.run(writer, "Findings:\n" + "\n".join(filter(None, claims)))).text


async def pretend(request):
    await trio.sleep(random.uniform(0.05, 0.25))
    kind, _, text = request["messages"][-1]["content"].partition(":")
    return {
        "Topic": tool_call("final_result", questions=[f"What is point {n} about{text}?" for n in range(1, 21)]),
        "Question": f"Nobody knows:{text}",
        "Claim": tool_call("final_result", verdict="holds"),
        "Findings": f"A report on {len(text.strip().splitlines())} findings.",
    }[kind]


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("topic")
    parser.add_argument("--store", type=SqliteStore, default="research.db", metavar="PATH")
    parser.add_argument("--run", default="one", help="the name by which the next start finds this work")
    parser.add_argument("--reuse", metavar="RUN")
    parser.add_argument("--max-tokens", type=int, default=500_000, help="for the whole run, over all its starts")
    args = parser.parse_args()
    name = os.environ.get("TOOLNEXUS_MODEL")
    model = {"llm": {"model": name, "max_output_tokens": 2000}} if name else {"in_process": ScriptedModel([pretend])}
    options = {"store": args.store, "run_id": args.run, "budget": Budget(max_tokens=args.max_tokens), **model}
    try:
        async with report.stream(args.topic, reuse=args.reuse, **options) as events:
            async for event in events:
                if event.type == "progress":
                    print(repr(event.delta), file=sys.stderr)
    except ToolnexusError as error:
        return str(error)
    if events.result.limit:
        return f"The run stopped at {events.result.limit}. Raise --max-tokens to carry on."
    if events.result.is_error:
        return f"{events.result.text}\nThe same command tries that step again."
    print(events.result.text)


if __name__ == "__main__":
    sys.exit(trio.run(main))
