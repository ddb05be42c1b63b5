"""A research job: typed findings, one budget and a progress bar. Kill it, start it again, and it carries on.

python examples/research.py                  # 300 made-up topics
python examples/research.py topics.txt       # one topic a line

A function stands in for the model unless TOOLNEXUS_MODEL names one.
"""

import argparse
import dataclasses
import json
import os
import random
import sys
from pathlib import Path
from typing import Literal

import trio
from rich.console import Console
from rich.progress import Progress

from toolnexus import ToolnexusError
from toolnexus.agents import AgentRuntime, Budget, agent
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, tool_call


@dataclasses.dataclass
class Finding:
    claim: str
    confidence: Literal["low", "medium", "high"]


researcher = agent(
    "researcher",
    does="finds out one thing about a topic",
    soul="State the most important fact about the topic, and how sure you are of it.",
    output=Finding,
    budget=Budget(max_turns=4, max_wall_ms=120_000),  # for each topic, so that none can hang
)


async def pretend(request):
    await trio.sleep(random.uniform(0.2, 1))
    return tool_call("final_result", claim=f"{request['messages'][-1]['content']} needs more study.", confidence="low")


async def research(topics, *, store, max_tokens, concurrency):
    """Print a line of JSON for each finding. Return how many there are."""
    name = os.environ.get("TOOLNEXUS_MODEL")
    model = {"llm": {"model": name, "max_output_tokens": 2000}} if name else {"in_process": ScriptedModel([pretend])}
    found = 0
    # The run's id and the job's name are what the next process finds its work by.
    runtime = AgentRuntime(
        registry=researcher.registry(), store=store, run_id="research", max_concurrent_turns=concurrency, **model
    )
    budget = Budget(max_tokens=max_tokens)
    with Progress(console=Console(stderr=True), redirect_stdout=sys.stdout.isatty()) as progress:
        bar = progress.add_task("Researching", total=len(topics))
        async with (
            runtime as rt,
            rt.map(researcher, topics, concurrency=concurrency, budget=budget, retries=1, job="topics") as results,
        ):
            async for item in results:
                if finding := item.result.output:
                    found += 1
                    print(json.dumps({"topic": item.prompt, **dataclasses.asdict(finding)}), flush=True)
                else:
                    print(f"{item.prompt!r}: {item.result.limit or item.result.text!r}", file=sys.stderr)
                progress.advance(bar)
    if results.limit:
        print(f"The job stopped at {results.limit}. Raise --max-tokens to carry on.", file=sys.stderr)
    return found


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("topics", nargs="?", type=Path)
    parser.add_argument("--store", type=SqliteStore, default="research.db", metavar="PATH")
    parser.add_argument("--max-tokens", type=int, default=500_000, help="for the whole job, over all its starts")
    parser.add_argument("--concurrency", type=int, default=20)
    args = parser.parse_args()
    try:
        lines = args.topics.read_text("utf-8-sig").splitlines() if args.topics else [f"Topic {n}" for n in range(300)]
        topics = [line.strip() for line in lines if line.strip()]
        found = await research(topics, store=args.store, max_tokens=args.max_tokens, concurrency=args.concurrency)
    except (ToolnexusError, OSError, UnicodeError) as error:
        return str(error)
    return 0 if found == len(topics) else f"{found} of {len(topics)} topics have a finding."


if __name__ == "__main__":
    sys.exit(trio.run(main))
