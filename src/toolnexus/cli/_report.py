"""How one result is reported."""

import json
import re
import shlex
from typing import Any

import attrs
import msgspec

from .. import ToolnexusError
from ..agents import Budget, TaskResult
from ._exit import exit_code
from ._flags import Flags
from ._temporal import Temporal
from ._terminal import describe_request, note, open_console, print_json
from ._text import clean, raised_at

RESTING = "The workflow needs no answer: it sleeps, or waits for a message."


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
    elif result.status == "pending" and not result.requests:
        note(f"Pending. {RESTING}", "yellow")
    elif result.is_error:
        note(why_not_done(result), "red" if result.status == "error" else "yellow")
    return exit_code(result.status)


def why_not_done(result: TaskResult[Any]) -> str:
    if result.status == "error":
        is_bug = not isinstance(result.error, ToolnexusError)
        return f"Error: {result.text}{raised_at(result.error) if result.error and is_bug else ''}"
    if result.limit == "blocked":
        return f"Blocked: {result.text}"
    cause = f": stopped at the limit {limit_name(result.limit)}" if result.limit else ""
    return f"{result.status.capitalize()}{cause}."


def limit_name(limit: str) -> str:
    """A budget's limit with the flag that sets it, as in `maxTurns (--max-turns)`."""
    name = "max_cost_usd" if limit == "maxCost" else re.sub("([A-Z])", r"_\1", limit).lower()
    return f"{limit} (--{name.replace('_', '-')})" if name in attrs.fields_dict(Budget) else limit


def result_fields(result: TaskResult[Any]) -> dict[str, Any]:
    """A result as JSON."""
    fields = {name: getattr(result, name) for name in ("status", "text", "total_tokens", "estimated_tokens", "turns")}
    fields |= {"limit": result.limit, "requests": [attrs.asdict(request) for request in result.requests]}
    cost = None if result.cost_usd is None else float(result.cost_usd)
    output = None if result.output is None else _output(result)
    usage = msgspec.structs.asdict(result.usage)
    return fields | {"run_id": result.run_id, "agent": result.agent, "cost_usd": cost, "usage": usage, "output": output}


def _output(result: TaskResult[Any]) -> Any:
    """A typed answer's text is its JSON. Only a workflow gives a string, or a date or the like, as it is."""
    try:
        return result.text if result.output == result.text else json.loads(result.text)
    except ValueError:
        return result.text
