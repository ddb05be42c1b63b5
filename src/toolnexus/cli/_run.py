"""`toolnexus run`."""

import contextlib
import shlex
import sys
from typing import Any

import click
import trio

from .. import ConfigError, Document, Image
from ..agents import Agent, RunOptions, TaskResult, Workflow
from ._exit import run_to_exit
from ._flags import Flags, attach_option, json_option, shared_flags
from ._report import report
from ._screen import progress
from ._team import load_team
from ._terminal import note

MAX_PROMPT_BYTES = 64 * 2**20

Message = str | list[str | Image | Document]


@click.command()
@click.argument("team")
@click.argument("prompt", required=False)
@attach_option
@json_option
@click.option("--quiet", "-q", is_flag=True, help="Show no progress.")
@shared_flags
def run(
    team: str, prompt: str | None, attachments: list[Image | Document], as_json: bool, quiet: bool, flags: Flags
) -> None:
    """Give TEAM one PROMPT, or with - the one on stdin. The answer goes to stdout, and progress to stderr.

    A workflow takes a typed input as JSON, and needs no PROMPT if it has no input.

    Exit codes: 0 done, 1 error, 2 usage, 3 pending, 4 incomplete, 130 interrupted.
    """
    loaded = load_team(team)
    prompt = _read_stdin() if prompt == "-" else prompt
    if prompt is not None and not prompt.strip():
        raise ConfigError("the prompt is empty")
    given: list[Message] = [] if prompt is None else [[prompt, *attachments] if attachments else prompt]

    async def work() -> int:
        async with flags.open(loaded) as (agent, options):
            if not given and (attachments or not isinstance(agent, Workflow)):
                raise click.UsageError("Missing argument 'PROMPT'.")
            options["budget"] = flags.budget
            if flags.store and not quiet:
                note(f"run {options['run_id']}")
            try:
                with contextlib.redirect_stdout(sys.stderr):  # what a tool prints is no part of the answer
                    result = await (agent.run(*given, **options) if quiet else _watch(agent, given, options))
            except* trio.Cancelled:
                again = f" To continue, run it again with --run-id {shlex.quote(str(options['run_id']))}"
                note("Interrupted." + again * bool(flags.store), "yellow")
                raise
        return report(result, team, flags, as_json=as_json)

    run_to_exit(work)


async def _watch(agent: Agent[Any], given: list[Message], options: RunOptions) -> TaskResult[Any]:
    async with agent.stream(*given, **options) as events, progress() as screen:
        async for event in events:
            screen.apply(event)
    return events.result


def _read_stdin() -> str:
    data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise ConfigError(f"the prompt on stdin is over {MAX_PROMPT_BYTES >> 20} MiB")
    try:
        return data.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise ConfigError("the prompt on stdin is not UTF-8 text") from None
