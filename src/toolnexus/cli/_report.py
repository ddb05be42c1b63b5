"""How one result is reported."""

import shlex
from typing import Any

import attrs

from ..agents import TaskResult
from ._exit import exit_code
from ._flags import Flags
from ._temporal import Temporal
from ._terminal import describe_request, note, open_console, print_json
from ._text import clean


def report(result: TaskResult[Any], team: str, flags: Flags, *, as_json: bool, temporal: Temporal | None = None) -> int:
    """Print the answer on stdout, and on stderr why there is none. Return the exit code."""
    if as_json:
        print_json(result_fields(result))
    elif result.text and result.status in ("done", "incomplete"):
        print(clean(result.text).removesuffix("\n"), flush=True)
    where = " ".join(filter(None, [flags.store_flag(), flags.model_flags(), temporal.flags() if temporal else ""]))
    for request in result.requests:
        open_console(stderr=True).print(describe_request(request))
        if flags.store:
            note(f"toolnexus answer {shlex.quote(team)} {request.id} {where} --yes   (or --no)", "")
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


def result_fields(result: TaskResult[Any]) -> dict[str, Any]:
    """A result as JSON."""
    fields = {name: getattr(result, name) for name in ("status", "text", "total_tokens", "estimated_tokens", "turns")}
    fields |= {"limit": result.limit, "requests": [attrs.asdict(request) for request in result.requests]}
    return fields | {"run_id": result.run_id}
