"""`--dry-run`: what a job would send, and the least that it would cost."""

import contextlib
import textwrap
from collections.abc import Sequence
from typing import Any

import attrs

from ... import LLM, ConfigError
from ...agents import Agent
from ...models import price_of
from .._text import clean, count, dollars
from ._input import Input
from ._table import Table

PROMPTS_SHOWN = 3
CHARS_SHOWN = 2000
_CHARS_PER_TOKEN = 4
_CACHED_FROM = 1024  # tokens; no provider caches a shorter start


async def print_plan(
    agent: Agent[Any],
    source: Input,
    chosen: int,
    samples: int,
    plans: Sequence[tuple[str | None, LLM, Sequence[int]]],
    table: Table | None,
) -> None:
    """`plans` has each model, with the positions of those of the `chosen` rows that it has not answered."""
    unit = source.layout.unit
    for entry in map(source.at, max((to_run for _, _, to_run in plans), key=len)[:PROMPTS_SHOWN]):
        prompt = entry.prompt or ""
        shown = prompt[:CHARS_SHOWN] + "…" * (len(prompt) > CHARS_SHOWN)
        shown += "".join(f"\n[attached: {path}]" for path in entry.attachments)
        print(f"{unit.capitalize()} {entry.row.number}:\n{textwrap.indent(clean(shown), '    ')}\n")
    if table:
        print(f"Columns to add: {clean(', '.join(table.columns))}.")
    for model, llm, to_run in plans:
        counts = {"to run": len(to_run), "done before": chosen - len(to_run), "skipped": source.rows - source.prompts}
        counts["not chosen"] = source.prompts - chosen
        parts = (f"{number:,} {what}" for what, number in counts.items() if number or what == "to run")
        print(f"{count(source.rows, 'row')}{f' for {clean(model)}' if model else ''}: {', '.join(parts)}.")
        chars = sum(len(source.at(position).prompt or "") for position in to_run)
        await _print_cost(agent, llm, len(to_run) * samples, chars * samples)
    print("No model was called. Tools, attachments and further calls come on top: --limit 10 shows the real cost.")


async def _print_cost(agent: Agent[Any], llm: LLM, calls: int, chars: int) -> None:
    definition = agent.registry()[agent.name]
    if definition.body:
        return print("A workflow's code decides what it calls, so the cost shows only once it runs.")
    shared = (len(definition.soul or "") + definition.offer()[1]) // _CHARS_PER_TOKEN  # sent with every row
    own = chars // _CHARS_PER_TOKEN
    least = f"At least {count(calls, 'model call')} and about {count(own + shared * calls, 'input token')}"
    price = None
    with contextlib.suppress(ConfigError):  # no model is named yet
        price = await price_of(llm_of(agent, llm))
    if price:
        rate = min(price["cache_read"], price["input"]) if shared >= _CACHED_FROM else price["input"]
        print(f"{least}, which cost {dollars((own * price['input'] + shared * calls * rate) / 10**6)}.")
        print(f"Each 100 tokens of answer to every row add {dollars(100 * calls * price['output'] / 10**6)}.")
    else:
        print(f"{least}. The model has no known price: give it one under [llm], or install the extra `prices`.")


def llm_of(agent: Agent[Any], llm: LLM) -> LLM:
    if isinstance(agent.model, LLM):
        return agent.model
    return llm if agent.model in (None, "", "inherit") else attrs.evolve(llm, model=agent.model)
