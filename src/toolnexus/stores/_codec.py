"""Records to JSON and back."""

import functools
import time
from collections.abc import Iterable, Iterator
from typing import Any, Union

import msgspec

from .._base._errors import StoreError, describe
from .._base._records import Record
from .._base._results import Request
from .._base._state import AgentState

# Values that are not JSON, in a result's metadata or a request's data, are stored as their repr.
_encoder = msgspec.json.Encoder(enc_hook=repr)


def encode(agent_id: str, record: Record) -> bytes:
    """`[seconds since the epoch, handle id, record]`."""
    return _encoder.encode((round(time.time(), 3), agent_id, record))


def encode_request(request: Request) -> bytes:
    return _encoder.encode(request)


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
            record.apply(agent := agents[agent_id])
        except Exception as error:  # whatever a record that does not fit the ones before it trips over
            raise StoreError(
                f"record {number} of run {run_id!r} is damaged ({describe(error)}): "
                "restore the store from a backup, or delete the run"
            ) from error
        yield at, agent, record
