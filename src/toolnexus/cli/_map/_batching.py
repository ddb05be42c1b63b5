"""`--batch` and `--cancel`: a job's model calls go through the provider's batch API."""

import contextlib
import logging
from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal

import attrs
import click

from ... import LLM
from ...agents import Agent, AgentRuntime, TaskResult
from .._flags import Command, allow_open_files
from .._team import Team
from .._terminal import note
from .._text import count, one_line
from ._prompts import Prompts

Mode = bool | Literal["cancel"]  # as `LLM.batch`

ROWS_AT_ONCE = 10_000  # a waiting row takes about 20 KiB
ROWS_WITH_TOOLS_AT_ONCE = 1000  # the tools of all of them run together when their batch ends


def batch_flags(command: Command) -> Command:
    batch = click.option("--batch", is_flag=True, help="Use the provider's batch API: half the price, within 24 hours.")
    cancel = click.option("--cancel", is_flag=True, help="Cancel the job's batches, and collect what has finished.")
    return batch(cancel(command))


def mode_of(team: Team, *, batch: bool, cancel: bool, has_store: bool, on_temporal: bool) -> Mode:
    """The flags, or else `batch` under [llm] in the team file."""
    flag = "--cancel" if cancel else "--batch"
    if (batch or cancel) and on_temporal:
        raise click.UsageError(f"With --temporal the workers call the model: leave out {flag}.")
    if (batch or cancel) and not has_store:
        raise click.UsageError(f"{flag} needs --store, or a file as --out, so that a batch can be found again.")
    return "cancel" if cancel else batch or (not on_temporal and team.llm.batch)


def in_mode(team: Team, mode: Mode) -> Team:
    return attrs.evolve(team, llm=attrs.evolve(team.llm, batch=mode)) if mode else team


def put_own_models_in_mode(first: Agent[Any], mode: Mode) -> None:
    """An agent that has an `LLM` of its own inherits no setting from the team's."""
    for definition in first.registry().values() if mode else ():
        if isinstance(agent := definition.source, Agent) and isinstance(agent.model, LLM):
            agent.model = attrs.evolve(agent.model, batch=mode)


def rows_at_once(first: Agent[Any]) -> int:
    agents = first.registry()
    if len(agents) == 1 and not first.uses.get("tools"):
        return ROWS_AT_ONCE
    allow_open_files(256 + 4 * ROWS_WITH_TOOLS_AT_ONCE)
    return ROWS_WITH_TOOLS_AT_ONCE


async def up_to_last_unfinished(prompts: Prompts, runtime: AgentRuntime, is_last_model: bool) -> AsyncIterator[Any]:
    """The prompts, until every row that the last run left unfinished has been taken up. Later rows were never sent."""
    views = ((item, runtime.inspect(item)) for job in runtime.root.children for item in job.children)
    waiting = [(item, view) for item, view in views if view.state not in ("closed", "suspended")]
    async with contextlib.aclosing(prompts.__aiter__()) as source:
        while waiting and (prompt := await anext(source, None)) is not None:
            yield prompt
            while waiting and runtime.inspect(waiting[-1][0]) != waiting[-1][1]:
                waiting.pop()
    if is_last_model and (missed := sum(runtime.inspect(item) == view for item, view in waiting)):
        note(
            f"Not cancelled: {count(missed, 'unfinished row')} that this command does not ask. "
            "If they are in a batch, cancel it with the team file, rows and flags that sent it.",
            "yellow",
        )


def was_cancelled(result: TaskResult[Any]) -> bool:
    """With `--cancel`: whether the row is only left for a later run. A wrong key, say, has a reason."""
    return result.status == "error" and getattr(result.error, "reason", None) is None


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(one_line(record.getMessage(), 2000), "yellow" if record.levelno >= logging.WARNING else "")


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Also without `--batch`: a job collects the batches of its earlier runs in any case."""
    logger, handler = logging.getLogger("toolnexus.batches"), _Notes()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
