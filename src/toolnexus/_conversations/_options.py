"""The options of the calls on a conversation."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from .._values._allowance import Allowance
from .._values._budget import Budget
from ..models import LLM
from ..tools import Tool
from ._turns import IfPending


class CallOptions(TypedDict, total=False):
    """The options of one call on a conversation. `tools` are added to the agent's own tools.

    `llm` takes the place of the `llm` or `in_process` that the conversations were opened with.

    `budget` caps the turn that the call starts. If the call continues a parked turn, that turn keeps its own budget.
    """

    budget: Budget | None
    deps: Any
    allowances: Sequence[Allowance]
    tools: Sequence[Tool]
    llm: LLM | Mapping[str, Any] | None


class MessageOptions(CallOptions, total=False):
    """The options of one message. The defaults are `if_busy="queue"` and `if_pending="defer"`.

    `replaces` is the id of a message to `rewind` first, unless this one is refused or is a repeat.

    `attempt_id` is for a client that regenerates by sending a message again under its own id. `result` knows an attempt
    from then on, and one that comes again replaces nothing.
    """

    message_id: str | None
    replaces: str | None
    attempt_id: str | None
    if_busy: Literal["queue", "reject", "interrupt"]
    if_pending: IfPending


CALL_OPTIONS, MESSAGE_OPTIONS = CallOptions.__optional_keys__, MessageOptions.__optional_keys__
