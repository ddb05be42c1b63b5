"""Records to JSON and back."""

import functools
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, Union

import attrs
import msgspec

from .._base._errors import StoreError, describe
from .._base._records import Answered, Asked, Began, Closed, Finished, Record, Spawned, Woken
from .._base._results import Answer, Request
from .._base._state import AgentState
from .._base._text import encodable
from ._values import plain

_Holder = TypeVar("_Holder", Request, Answer)
_WITH_HOST_VALUES = frozenset({Finished, Asked, Answered})
_CHILDREN = {
    "root": ("spawned", "called", "map"),
    "map": ("called",),
    "spawned": ("spawned", "delegated"),
    "called": ("delegated",),
    "delegated": ("delegated",),
}
_encoder = msgspec.json.Encoder(enc_hook=repr)


def encode(agent_id: str, record: Record) -> bytes:
    """`[seconds since the epoch, handle id, record]`."""
    if type(record) in _WITH_HOST_VALUES:
        record = _storable(record)
    return _to_json((round(time.time(), 3), agent_id, record))


def encode_request(request: Request) -> bytes:
    return _to_json(_with_plain_data(request))


def _storable(record: Record) -> Record:
    match record:
        case Finished(result=result) if result.metadata:
            return msgspec.structs.replace(record, result=attrs.evolve(result, metadata=plain(result.metadata)))
        case Asked():
            return msgspec.structs.replace(record, request=_with_plain_data(record.request))
        case Answered():
            return Answered(_with_plain_data(record.answer))
    return record


def _with_plain_data(holder: _Holder) -> _Holder:
    return attrs.evolve(holder, data=plain(holder.data))


def _to_json(value: object) -> bytes:
    try:
        return _encoder.encode(value)
    except UnicodeEncodeError:  # such as an undecodable file name in a message
        return _encoder.encode(_spelled_out(msgspec.to_builtins(value, enc_hook=repr, str_keys=True)))


def _spelled_out(value: object) -> object:
    if isinstance(value, dict):
        return {_spelled_out(key): _spelled_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spelled_out(item) for item in value]
    return encodable(value) if isinstance(value, str) else value


@functools.cache
def _decoder() -> "msgspec.json.Decoder[tuple[float, str, Record]]":
    any_record: Any = Union[tuple(Record.__subclasses__())]  # noqa: UP007
    return msgspec.json.Decoder(tuple[float, str, any_record])


def replay(run_id: str, root: AgentState, lines: Iterable[bytes]) -> Iterator[tuple[float, AgentState, Record]]:
    """Apply each record to the tree under `root`, and yield it with its time and its agent."""
    agents, decode = root.run.agents, _decoder().decode
    for number, line in enumerate(lines, 1):
        try:
            at, agent_id, record = decode(line)
            agent = agents[agent_id]
            _check_fit(agent, record)
            record.apply(agent)
        except Exception as error:  # whatever a record that does not fit the ones before it trips over
            raise StoreError(
                f"record {number} of run {run_id!r} is damaged ({describe(error)}): "
                "restore the store from a backup, or delete the run"
            ) from error
        yield at, agent, record


def _check_fit(agent: AgentState, record: Record) -> None:
    """Refuse what no runtime records, and what would leave a restored one waiting for work that nothing starts."""
    match record:
        case Spawned() | Woken() | Began() | Closed() if agent.closed:
            raise ValueError(f"{agent.id} is closed")
        case Spawned(kind=kind) if kind not in _CHILDREN[agent.kind]:
            raise ValueError(f"{agent.id} cannot have a child of the kind {kind!r}")
        case Woken() if agent.kind in ("root", "map"):
            raise ValueError(f"{agent.id} is no agent")
        case Woken() if agent.kind != "spawned" and (agent.turn or agent.wakes):
            raise ValueError(f"{agent.id} belongs to a call, and has a wake already")
        case Began() | Closed() if agent.turn:
            raise ValueError(f"{agent.id} has a turn under way")
        case Closed() if agent.open_children and agent.kind not in ("called", "delegated"):
            raise ValueError(f"{agent.id} has open children")
