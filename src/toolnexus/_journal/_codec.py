"""Records to JSON and back."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any, Union

import attrs
import msgspec
import trio

from .._values._errors import StoreError, describe
from .._values._json import to_storable
from .._values._results import Request, ToolResult
from ._numbers import LARGEST, with_readable_numbers
from ._old_formats import OldRecord
from ._records import (  # noqa: F401  the decoder takes every `Record`
    Answered,
    Asked,
    Began,
    Closed,
    Finished,
    Record,
    Spawned,
    Woken,
    _checks,
    _edits,
    _handoffs,
    _plans,
)
from ._state import AgentState

RECORDS_PER_PASS = 500
_WITH_HOST_VALUES = frozenset({Finished, Asked, Answered})
_CHILDREN = {
    "root": ("spawned", "called", "map"),
    "map": ("called",),
    "spawned": ("spawned", "delegated"),
    "called": ("delegated",),
    "delegated": ("delegated",),
}
_encode = msgspec.json.Encoder().encode
_decode_request = msgspec.json.Decoder(Request).decode

UNFINISHED = "\nunfinished"  # the entry that keeps a run from `prune`. No stored `message_id` has a line break


def encode(agent_id: str, record: Record) -> bytes:
    """`[seconds since the epoch, handle id, record]`."""
    if type(record) in _WITH_HOST_VALUES:
        record = _storable(record)
    return _checked_json((time.time_ns() // 1_000_000 / 1000, agent_id, record), _decoder().decode)


def encode_request(request: Request) -> bytes:
    return _checked_json(_storable_request(request), _decode_request)


def encode_state(value: msgspec.Struct) -> bytes:
    """A part of a run's state, with the stand-ins that its records have in the journal."""
    try:
        return _encode(value)
    except (TypeError, ValueError, OverflowError, RecursionError):
        return _encode(_mended(value))


def decode_request(body: bytes) -> Request:
    return _decode_request(with_readable_numbers(body, _decode_request))


def readable_record(line: bytes) -> bytes:
    """The record as it is, unless it holds a number that is too large to read."""
    return with_readable_numbers(line, _decoder().decode)


def _storable(record: Record) -> Record:
    match record:
        case Finished(result=result) if result.metadata or type(result) is not ToolResult:
            result = ToolResult(result.output, result.is_error, to_storable(result.metadata), media=result.media)
            return msgspec.structs.replace(record, result=result)
        case Asked():
            return msgspec.structs.replace(record, request=_storable_request(record.request))
        case Answered(answer=answer):
            answer = attrs.evolve(answer, data=to_storable(answer.data), args=to_storable(answer.args))
            return msgspec.structs.replace(record, answer=answer)
    return record


def _storable_request(request: Request) -> Request:
    # JSON has null for NaN and both infinities. That reads as "never expires", which is wrong for one of them.
    expires_at = 0.0 if request.expires_at == -math.inf else request.expires_at
    return attrs.evolve(request, data=to_storable(request.data), args=to_storable(request.args), expires_at=expires_at)


def _checked_json(value: object, decode: Callable[[bytes], object]) -> bytes:
    """Write nothing that has not been read back: one unreadable record would cost its whole run."""
    try:
        decode(line := _encode(value))
    except (TypeError, ValueError, OverflowError, RecursionError):
        decode(line := _encode(_mended(value)))
    return line


def _mended(value: Any) -> Any:
    """A record, or a part of one, with stand-ins for what JSON cannot hold. Each field keeps its type."""
    if isinstance(value, list | tuple):
        return [_mended(item) for item in value]
    if isinstance(value, int) and not isinstance(value, bool):
        return max(-LARGEST, min(int(value), LARGEST))
    if isinstance(value, Decimal):
        return value
    if isinstance(value, msgspec.Struct):
        fields = {name: _mended(getattr(value, name)) for name in value.__struct_fields__}
        return msgspec.structs.replace(value, **fields)
    if attrs.has(type(value)):
        names = attrs.fields_dict(type(value)).keys() - {"data"}  # which has no type to keep, and is storable already
        return attrs.evolve(value, **{name: _mended(getattr(value, name)) for name in names})
    return to_storable(value)


@functools.cache
def _decoder() -> "msgspec.json.Decoder[tuple[float, str, Record | OldRecord]]":
    any_record: Any = Union[(*Record.__subclasses__(), *OldRecord.__subclasses__())]
    return msgspec.json.Decoder(tuple[float, str, any_record])


def replay(run_id: str, root: AgentState, lines: Iterable[bytes]) -> Iterator[tuple[float, AgentState, Record]]:
    """Apply each record to the tree under `root`, and yield it with its time and its agent."""
    agents, decode = root.run.agents, _decoder().decode
    for number, line in enumerate(lines, 1):
        try:
            at, agent_id, stored = decode(line)
            record = stored.upgraded() if isinstance(stored, OldRecord) else stored
            agent = agents[agent_id]
            _check_fit(agent, record)
            record.apply(agent)
        except Exception as error:  # whatever a record that does not fit the ones before it trips over
            raise StoreError(
                f"record {number} of run {run_id!r} is damaged ({describe(error)}): "
                "restore the store from a backup, or delete the run"
            ) from error
        yield at, agent, record


async def replay_all(
    run_id: str,
    root: AgentState,
    lines: Sequence[bytes],
    note: Callable[[AgentState, Record, float], None] | None = None,
) -> None:
    """Apply the records for a reader, and let other tasks run meanwhile. `note` is shown each one, with its time."""
    for count, (at, agent, record) in enumerate(replay(run_id, root, lines), 1):
        if note:
            note(agent, record, at)
        if not count % RECORDS_PER_PASS:
            await trio.lowlevel.checkpoint()


def _check_fit(agent: AgentState, record: Record) -> None:
    """Refuse what no runtime records, and what would leave a restored one waiting for work that nothing starts."""
    match record:
        case Spawned() | Woken() | Began() | Closed() if agent.closed:
            raise ValueError(f"{agent.id} is closed")
        case Spawned(kind=kind) if kind not in _CHILDREN[agent.kind]:
            raise ValueError(f"{agent.id} cannot have a child of the kind {kind!r}")
        case Woken() if agent.kind in ("root", "map"):
            raise ValueError(f"{agent.id} is no agent")
        case Woken() if (
            agent.kind != "spawned" and not (agent.call and agent.call.keeps_child) and (agent.turn or agent.wakes)
        ):
            raise ValueError(f"{agent.id} belongs to a call, and has a wake already")
        case Began() | Closed() if agent.turn:
            raise ValueError(f"{agent.id} has a turn under way")
        case Closed() if agent.open_children and agent.kind not in ("called", "delegated"):
            raise ValueError(f"{agent.id} has open children")
