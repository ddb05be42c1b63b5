"""The base of all records."""

from typing import ClassVar

import msgspec

from .._state import AgentState


class Record(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    of_turn: ClassVar[bool] = False  # it only says how far a turn has come

    def apply(self, agent: AgentState) -> None:
        raise NotImplementedError
