"""`toolnexus answer`."""

import contextlib
import sys
import time
from typing import Any

import attrs
import click
import msgspec

from .. import Answer, ConfigError, Request, UnknownRequest
from ..agents import Agent, Budget, RunOptions, TaskResult
from ..stores import OpenRequest, open_store
from ._exit import run_to_exit
from ._flags import Flags, json_option, shared_flags
from ._report import report
from ._screen import progress
from ._team import load_team
from ._temporal import Temporal, temporal_flags
from ._terminal import describe_request, note, open_console


def _json_object(_context: click.Context, _option: click.Parameter, text: str | None) -> dict[str, Any] | None:
    try:
        return None if text is None else msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"""write a JSON object, such as '{{"amount": 20}}' ({error}).""") from None


@click.command()
@click.argument("team")
@click.argument("request_id")
@click.option("--yes", is_flag=True, help="Let the call run.")
@click.option("--no", is_flag=True, help="Decline it.")
@click.option("--text", help="With --yes, the answer to a question. With --no, the reason.")
@click.option(
    "--args", "edits", metavar="JSON", callback=_json_object, help="With --yes, the arguments to change, as an object."
)
@json_option
@shared_flags
@temporal_flags
def answer(
    team: str,
    request_id: str,
    yes: bool,
    no: bool,
    text: str | None,
    edits: dict[str, Any] | None,
    as_json: bool,
    temporal: Temporal | None,
    flags: Flags,
) -> None:
    """Answer a request that `toolnexus pending` lists, and continue its run with TEAM.

    The output and the exit codes are those of `toolnexus run`.
    """
    if yes == no:
        raise click.UsageError("Give one of --yes and --no.")
    if no and edits is not None:
        raise click.UsageError("--args goes with --yes: a call that is declined does not run.")
    if not flags.store:
        raise click.UsageError("Missing option '--store': the store that keeps the run.")
    capped = flags.budget != Budget()
    if temporal and (capped or flags.model_flags()):
        raise click.UsageError("With --temporal the run keeps its caps and its workers' model: leave those flags out.")
    loaded = load_team(team)

    async def work() -> int:
        found = await _find(request_id, flags)
        args = None if edits is None else found.request.args | edits
        reply = Answer(request_id, yes, data=text if yes else None, reason=text if no else None, args=args)
        open_console(stderr=True).print(describe_request(attrs.evolve(found.request, args=args or found.request.args)))
        async with attrs.evolve(flags, run_id=found.run_id).open(loaded, needs_model=not temporal) as (agent, options):
            verdict = _verdict(reply, found.request)
            with contextlib.redirect_stdout(sys.stderr):
                if temporal:
                    async with temporal.open(options) as cluster:
                        await cluster.answer(agent, reply, run_id=found.run_id)
                        note(f"{verdict} A worker continues the run, even if you stop waiting here.")
                        result = await cluster.result(agent, found.run_id)
                else:
                    options["budget"] = flags.budget if capped else None
                    result = await _watch(agent, reply, verdict, options)
        return report(result, team, flags, as_json=as_json, temporal=temporal)

    run_to_exit(work)


def _verdict(reply: Answer, request: Request) -> str:
    if request.expires_at is not None and time.time() > request.expires_at:
        return "The request has expired, which counts as declined."
    if reply.args not in (None, request.args):
        return "Approved, with the arguments changed as shown."
    return "Approved." if reply.ok else "Declined."


async def _watch(agent: Agent[Any], reply: Answer, verdict: str, options: RunOptions) -> TaskResult[Any]:
    async with agent.stream_resume(reply, **options) as events:
        first = await anext(events)  # an answer that is refused causes none
        note(verdict)
        async with progress() as screen:
            screen.apply(first)
            async for event in events:
                screen.apply(event)
    return events.result


async def _find(request_id: str, flags: Flags) -> OpenRequest:
    assert flags.store
    async with open_store(flags.store) as store:
        found = next((each for each in await store.pending() if each.request.id == request_id), None)
        if found is None:
            raise UnknownRequest(f"request {request_id!r} is not open: `toolnexus pending` lists those that are")
        if flags.run_id not in (None, found.run_id):
            raise ConfigError(f"request {request_id} belongs to the run {found.run_id!r}: leave out --run-id")
    return found
