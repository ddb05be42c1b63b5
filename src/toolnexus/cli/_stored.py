"""Describes a stored run as text, or as data for JSON."""

import json
import time
from collections import deque
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any

import attrs

from ..integrations._agent_tree import is_script
from ..stores import RunInfo, RunView, StoredHandle, StoredStep
from ._text import count, one_line, to_json, tokens

_SPEND = "total_tokens", "estimated_tokens", "cost_usd", "tool_calls"
_OF_A_HANDLE = "id", "agent", "kind", "key", "status", "limit", "text", "turns", "history"


def when(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
    except (OverflowError, OSError, ValueError):  # a request may expire beyond the calendar
        return f"{seconds:g} s after 1970"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def run_status(run: RunInfo) -> str:
    return "cut off" if run.status == "running" and not run.owned else run.status


def calls(*handles: StoredHandle) -> str:
    asked = sum(len(message.get("tool_calls") or ()) for handle in handles for message in handle.history)
    asked += sum(step.kind == "call" for handle in handles for step in handle.steps)
    return f"{count(sum(handle.turns for handle in handles), 'model call')}, {count(asked, 'tool call')}"


def waits(*handles: StoredHandle) -> list[str]:
    """What these workflows are waiting for, other than an answer."""
    steps = (step for handle in handles for step in handle.steps if step.result is None)
    return list(dict.fromkeys(_wait(step) for step in steps if step.kind in ("sleep", "receive")))


def _wait(step: StoredStep) -> str:
    until = "" if step.due is None else f" until {when(step.due)}"
    return f"sleeps{until}" if step.kind == "sleep" else f"waits for a message{until}"


def summary(run: RunView) -> str:
    agents = count(sum(handle.kind != "map" for handle in run.handles), "agent")
    billed = tokens(run.root.total_tokens, run.root.estimated_tokens, run.root.cost_usd)
    spend = f"{agents}, {calls(*run.handles)}, {billed}"
    return f"{run_status(run)} · {when(run.created)} · {duration(run.updated - run.created)} · {spend}"


def as_data(run: RunView) -> dict[str, Any]:
    """`history` is that of the run's top agent, or `None` if it has several."""
    tops = [handle for handle in run.root.children if handle.kind != "map"]
    return {
        **{field.name: getattr(run, field.name) for field in attrs.fields(RunInfo)},
        **{name: getattr(run.root, name) for name in _SPEND},
        "history": tops[0].history if len(tops) == 1 else None,
        "handles": [
            {name: getattr(handle, name) for name in (*_OF_A_HANDLE, *_SPEND)}
            | {"requests": list(map(attrs.asdict, handle.requests)), "steps": list(map(attrs.asdict, handle.steps))}
            for handle in run.handles
        ],
    }


def only_under(run: RunView, ids: Collection[str]) -> RunView:
    """The run as if its job had only these items."""
    items = tuple(handle for handle in run.handles if handle.id in ids)
    jobs = tuple(_with_only(items, job) for job in run.root.children if any(each.id in ids for each in job.children))
    handles = tuple(handle for job in jobs for handle in _subtree(job))
    return attrs.evolve(run, root=_with_only(jobs, run.root), handles=handles)


def _with_only(children: tuple[StoredHandle, ...], parent: StoredHandle) -> StoredHandle:
    costs = [child.cost_usd for child in children if child.cost_usd is not None]
    return attrs.evolve(
        parent,
        children=children,
        total_tokens=sum(child.total_tokens for child in children),
        estimated_tokens=sum(child.estimated_tokens for child in children),
        tool_calls=sum(child.tool_calls for child in children),
        cost_usd=sum(costs, Decimal(0)) if len(costs) == len(children) else None,
    )


def rows_by_request(run: RunView) -> dict[str, str]:
    """For each request that an item of a job has open, the item's key or else its prompt."""
    items = (item for top in run.root.children if top.kind == "map" and top.key for item in top.children)
    return {
        request.id: item.key if isinstance(item.key, str) else item.prompt or ""
        for item in items
        for handle in _subtree(item)
        for request in handle.requests
    }


def _subtree(handle: StoredHandle) -> Iterator[StoredHandle]:
    yield handle
    for child in handle.children:
        yield from _subtree(child)


def transcript(handle: StoredHandle) -> Iterator[tuple[str, str]]:
    """Pairs of a label and a text, which is not safe to print yet."""
    steps = deque(step for step in handle.steps if step.kind != "now" or not is_script(handle))
    for said, message in enumerate(handle.history, 1):
        if message["role"] == "user" and is_script(handle):
            yield "script", _in_words(message["content"])
        elif message["role"] == "tool":
            yield "failed" if message.get("is_error") else "result", _in_words(message["content"])
        elif message.get("content"):
            yield message["role"], _in_words(message["content"])
        for call in message.get("tool_calls") or ():
            yield "call", f"{call['function']['name']} {call['function']['arguments']}"
        while steps and steps[0].after <= said:
            yield from _step_in_words(steps.popleft())
    if handle.status == "error":
        yield "error", handle.text
    elif handle.limit:
        yield "limit", handle.limit


def _step_in_words(step: StoredStep) -> Iterator[tuple[str, str]]:
    match step.kind:
        case "run":
            yield "run", f"{step.child.rpartition('/')[2] if step.child else step.name} {step.args.get('prompt', '')}"
        case "call":
            yield "call", f"{step.name} {to_json(step.args)}"
        case "ask":
            yield "ask", step.args["prompt"]
        case _:
            yield step.kind, "" if step.due is None else f"until {when(step.due)}"
    if step.result and step.result.is_error:
        yield "failed", step.result.output
    elif step.result and step.kind != "sleep":
        reused = (step.result.metadata or {}).get("reused")
        yield "reused" if reused else "result", _result_in_words(step.kind, step.result.output)


def _result_in_words(kind: str, output: str) -> str:
    if kind in ("run", "call"):
        return output
    value = json.loads(output)
    if kind == "ask":
        more = value["data"] if value["ok"] else value["reason"]
        verdict = "yes" if value["ok"] else "no"
        return verdict if more is None else f"{verdict}: {more if isinstance(more, str) else to_json(more)}"
    return str(value if kind == "now" else value["text"] if value else "no message came in time")


def _in_words(content: object) -> str:
    return "\n".join(map(_part_in_words, content)) if isinstance(content, list) else str(content)


def _part_in_words(part: Any) -> str:
    """An image or a document becomes a note such as `[image: image/png, 2,048 bytes]`."""
    if not isinstance(part, dict) or "text" in part:
        return str(part["text"] if isinstance(part, dict) else part)
    holder = part.get("image_url") or part.get("file") or part
    fields = holder if isinstance(holder, dict) else {"url": holder}
    source = str(fields.get("url") or fields.get("file_data") or fields.get("file_url") or "")
    if source.startswith("data:"):
        head, _, encoded = source.partition(",")
        source = f"{head.removeprefix('data:').partition(';')[0]}, {count(len(encoded.rstrip('=')) * 3 // 4, 'byte')}"
    facts = filter(None, [fields.get("filename"), source.partition("?")[0]])  # a signed address has its key there
    kind = "image" if "image" in str(part.get("type")) else "document"
    return f"[{kind}: {one_line(', '.join(map(str, facts))) or 'held by the provider'}]"
