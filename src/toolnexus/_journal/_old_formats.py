"""The records of formats 1 and 2 that format 3 has replaced. A journal is never rewritten: they are upgraded as read.

Every other record of those formats is still one of today's, and must go on doing to a transcript what it did.
"""

import msgspec

from .._values._budget import Budget
from .._values._model import Message
from ._records import Began, Record, Spawned, Woken
from ._state import AgentState, Kind, RunKind, digest_of
from ._state_parts import Content, Origin


def kind_of(root: AgentState) -> RunKind:
    """The kind of a stored run. Formats 1 and 2 did not record it, but only a conversation's agent has a nonce."""
    if root.run.kind:
        return root.run.kind
    first = next(iter(root.children.values()), None)
    if first and first.spawn.nonce:
        return "conversation"
    return "call" if first and first.kind == "called" and root.spawned == 1 else "runtime"


class OldRecord(msgspec.Struct, forbid_unknown_fields=True):
    def upgraded(self) -> Record:
        raise NotImplementedError


class OldSpawned(OldRecord, tag="spawned"):
    name: str
    kind: Kind
    messages: list[Message] = []
    budget: Budget | None = None
    call: int | None = None
    key: str | int | None = None
    has_deps: bool = False
    prompt: Content | None = None
    defined: Budget | None = None
    foreign: bool = False
    background: bool = False
    nonce: str = ""
    max_result_chars: int | None = None

    def upgraded(self) -> Record:
        fields = msgspec.structs.asdict(self)
        return Spawned(detached="task" if fields.pop("background") else None, **fields)


class OldWoken(OldRecord, tag="woken"):
    prompt: Content | None = None
    message_id: str | None = None

    def upgraded(self) -> Record:
        if self.message_id is None:
            return Woken(self.prompt)
        return Woken(self.prompt, Origin(self.message_id, "" if self.prompt is None else digest_of(self.prompt)))


class OldBegan(OldRecord, tag="began"):
    deferred: list[int] = []
    only_compacts: bool = False

    def upgraded(self) -> Record:
        return Began(self.deferred, "compact" if self.only_compacts else None)
