"""`toolnexus run`, and how one result is reported."""

import contextlib
import shlex
import sys
from typing import Any

import click
import trio

from .. import ConfigError
from ..agents import Agent, RunOptions, TaskResult
from ._flags import Flags, json_option, shared_flags
from ._results import result_fields
from ._running import exit_code, run_to_exit
from ._screen import progress
from ._team import load_team
from ._terminal import describe_request, note, open_console, print_json
from ._text import clean

MAX_PROMPT_BYTES = 64 * 2**20


@click.command()
@click.argument("team")
@click.argument("prompt")
@json_option
@click.option("--quiet", "-q", is_flag=True, help="Show no progress.")
@shared_flags
def run(team: str, prompt: str, as_json: bool, quiet: bool, flags: Flags) -> None:
    """Give TEAM one PROMPT, or with - the one on stdin. The answer goes to stdout, and progress to stderr.

    Exit codes: 0 done, 1 error, 2 usage, 3 pending, 4 incomplete, 130 interrupted.
    """
    loaded = load_team(team)
    prompt = _read_stdin() if prompt == "-" else prompt
    if not prompt.strip():
        raise ConfigError("the prompt is empty")

    async def work() -> int:
        async with flags.open(loaded) as (agent, options):
            options["budget"] = flags.budget
            if flags.store and not quiet:
                note(f"run {options['run_id']}")
            try:
                with contextlib.redirect_stdout(sys.stderr):  # what a tool prints is no part of the answer
                    result = await (agent.run(prompt, **options) if quiet else _watch(agent, prompt, options))
            except* trio.Cancelled:
                again = f" To carry on, run it again with --run-id {shlex.quote(str(options['run_id']))}"
                note("Interrupted." + again * bool(flags.store), "yellow")
                raise
        return report(result, team, flags, as_json=as_json)

    run_to_exit(work)


async def _watch(agent: Agent[Any], prompt: str, options: RunOptions) -> TaskResult[Any]:
    async with agent.stream(prompt, **options) as events, progress() as screen:
        async for event in events:
            screen.apply(event)
    return events.result


def report(result: TaskResult[Any], team: str, flags: Flags, *, as_json: bool) -> int:
    """Print the answer on stdout, and on stderr why there is none. Return the exit code."""
    if as_json:
        print_json(result_fields(result))
    elif result.text and result.status in ("done", "incomplete"):
        print(clean(result.text).removesuffix("\n"), flush=True)
    for request in result.requests:
        open_console(stderr=True).print(describe_request(request))
        if flags.store:
            note(f"toolnexus answer {shlex.quote(team)} {request.id} {flags.store_flag()} --yes   (or --no)", "")
    if result.requests and not flags.store:
        note(
            "Pending, and no store keeps the run. Pass --store PATH to answer later, or use `toolnexus chat`.", "yellow"
        )
    elif result.is_error:
        note(why_not_done(result), "red" if result.status == "error" else "yellow")
    return exit_code(result.status)


def why_not_done(result: TaskResult[Any]) -> str:
    if result.status == "error":
        return f"Error: {result.text}"
    return f"{result.status.capitalize()}{f': stopped at the limit {result.limit}' if result.limit else ''}."


def _read_stdin() -> str:
    data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise ConfigError(f"the prompt on stdin is over {MAX_PROMPT_BYTES >> 20} MiB")
    try:
        return data.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise ConfigError("the prompt on stdin is not UTF-8 text") from None
