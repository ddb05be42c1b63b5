"""A conversation's recorded state as one value, so that loading it need not replay its whole journal.

A snapshot is only a shortcut, since the journal keeps every record. So its form simply follows the fields of the
state's classes, and one that other code wrote is ignored.
"""

import functools
import zlib
from typing import Any

import attrs
import msgspec

from .._values._json import to_storable
from ._codec import encode_state
from ._state import AgentState, Call, Latest, RunKind, RunState, Turn
from ._state_parts import Approval, Budgets, Draft, Spawn, Spend, Transcript, Undo

# For each class, the fields that point to other objects, or that a restore works out again.
_NOT_COPIED: dict[type[msgspec.Struct], set[str]] = {
    AgentState: {"run", "parent", "children", "call", "turn", "detached", "plan"},
    Transcript: {"call_ids", "history"},
    Latest: {"calls_made"},
    Turn: {"calls", "side_steps", "requests", "ready", "ready_side_steps", "was_cut"},
    Call: {"children", "ready", "inline", "collects"},
    **{part: set() for part in (Spawn, Budgets, Spend, Undo, Draft, Approval)},
}
_PARTS = tuple(_NOT_COPIED)


@functools.cache
def _image_of(kind: Any) -> Any:
    fields = [field for field in msgspec.structs.fields(kind) if field.name not in _NOT_COPIED[kind]]
    typed = [(field.name, _image_of(field.type) if field.type in _PARTS else field.type) for field in fields]
    return msgspec.defstruct(kind.__name__, typed, array_like=True)


class _Agent(msgspec.Struct, array_like=True):
    """Calls are named by their place in `calls`, and children by theirs in `children`."""

    state: msgspec.Raw
    turn: msgspec.Raw
    calls: list[tuple[msgspec.Raw, list[int]]]
    open_calls: list[int]
    tasks: list[int]
    detached: list[int]
    calls_made: list[int]
    children: list["_Agent"]


class _Snapshot(msgspec.Struct, array_like=True):
    form: int
    root: _Agent
    working: int
    last_status: str
    has_crashed: bool
    requests: list[str]  # oldest first
    kind: RunKind | None = None


@functools.cache
def _form() -> int:
    return zlib.crc32(repr([_image_of(kind).__struct_fields__ for kind in _NOT_COPIED]).encode())


def dump(root: AgentState) -> bytes | None:
    """`None` if the state is nested too deeply to write, or has a plan, which is replayed from its start anyway."""
    run = root.run
    if any(agent.plan for agent in run.agents.values()):
        return None
    try:
        snapshot = _Snapshot(_form(), _dump(root), run.working, run.last_status, run.has_crashed, list(run.requests))
        snapshot.kind = run.kind
        return msgspec.json.encode(snapshot)
    except RecursionError:
        return None


def load(data: bytes) -> AgentState | None:
    """The root, or `None` if this code cannot read the snapshot."""
    try:
        snapshot = msgspec.json.decode(data, type=_Snapshot)
        if snapshot.form != _form():
            return None
        run = RunState(kind=snapshot.kind)
        asking: dict[str, Any] = {}
        root = _load(snapshot.root, run, None, asking)
        run.working, run.last_status, run.has_crashed = snapshot.working, snapshot.last_status, snapshot.has_crashed
        for id in snapshot.requests:
            agent, call = asking[id]
            run.set_request(agent, call, call.request)
    except (ValueError, LookupError, RecursionError):
        return None
    return root


def _encode(value: Any, **changes: Any) -> msgspec.Raw:
    return msgspec.Raw(encode_state(_image(value, changes)))


def _image(value: Any, changes: dict[str, Any]) -> Any:
    """`changes` are by the name of a field, of the value or of any of its parts."""
    image = _image_of(value.__class__)
    fields = (changes[name] if name in changes else getattr(value, name) for name in image.__struct_fields__)
    return image(*(_image(each, changes) if type(each) in _NOT_COPIED else each for each in fields))


def _decode(kind: type[msgspec.Struct], data: msgspec.Raw, **more: Any) -> Any:
    return _original(kind, msgspec.json.decode(data, type=_image_of(kind)), **more)


def _original(kind: type[msgspec.Struct], image: Any, **more: Any) -> Any:
    fields = msgspec.structs.asdict(image)
    parts = {name: _original(part, fields[name]) for name, part in _parts_of(kind).items()}
    return kind(**fields | parts, **more)


@functools.cache
def _parts_of(kind: Any) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(kind) if field.type in _PARTS}


def _dump(agent: AgentState) -> _Agent:
    turn = agent.turn
    groups = (
        [turn.calls, (turn.side_steps or {}).values(), agent.detached, agent.latest.calls_made]
        if turn
        else [(), (), agent.detached, ()]
    )
    calls = {call: place for place, call in enumerate(dict.fromkeys(call for group in groups for call in group))}
    wanted = [child for child in agent.children.values() if not child.closed]
    wanted += [child for call in calls for child in call.children if child.closed]
    children = {child: place for place, child in enumerate(wanted)}
    open_calls, tasks, detached, calls_made = ([calls[call] for call in group] for group in groups)
    return _Agent(
        _encode(agent),
        _encode(turn, before=[] if turn.replies else turn.undo.before[: turn.undo.mark])
        if turn
        else msgspec.Raw(b"null"),
        [(_encode(call, **_host_values(call)), [children[child] for child in call.children]) for call in calls],
        open_calls,
        tasks,
        detached,
        calls_made,
        [_dump(child) for child in children],
    )


def _host_values(call: Call) -> dict[str, Any]:
    """As a journal keeps them, with no secret."""
    holders: dict[str, Any] = {name: getattr(call.approval, name) for name in ("asked", "gate_answer", "own_answer")}
    holders["request"] = call.request
    stored = {name: held and attrs.evolve(held, data=to_storable(held.data)) for name, held in holders.items()}
    return stored | {"result": call.result and attrs.evolve(call.result, metadata=to_storable(call.result.metadata))}


def _load(image: _Agent, run: RunState, parent: AgentState | None, asking: dict[str, Any]) -> AgentState:
    agent: AgentState = _decode(AgentState, image.state, run=run, parent=parent)
    children = [_load(child, run, agent, asking) for child in image.children]
    agent.children = {child.id: child for child in children}
    calls: list[Call] = [_decode(Call, data, children=[children[at] for at in places]) for data, places in image.calls]
    for call in calls:
        for child in call.children:
            child.call = call
        if call.request:
            asking[call.request.id] = agent, call
    agent.detached, agent.latest.calls_made = (
        [calls[at] for at in image.detached],
        [calls[at] for at in image.calls_made],
    )
    if bytes(image.turn) != b"null":
        tasks = {calls[at].id: calls[at] for at in image.tasks} or None
        agent.turn = _decode(Turn, image.turn, calls=[calls[at] for at in image.open_calls], side_steps=tasks)
    return agent
