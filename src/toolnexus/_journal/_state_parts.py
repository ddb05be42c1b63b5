"""The parts that a handle's, a turn's and a call's state are made of. None of them points back into the tree."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import msgspec

from .._values._budget import NO_BUDGET, Budget, Estimate
from .._values._inbox import InboxItem
from .._values._model import Message, Usage, size
from .._values._results import Answer, Request

ZERO = Decimal(0)
Content = str | list[dict[str, Any]]  # of a message: text, or parts with images and documents among them
Letter = tuple[InboxItem, bool]  # an item, and whether it steers
StoredAllowance = tuple[str, int | None, Decimal | None]  # a name, spelled in ASCII, with its caps


class Mutable(msgspec.Struct, eq=False):
    """An object with an identity. A Struct is made in C, several times faster than any class with an `__init__`."""

    __repr__ = object.__repr__


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """What came with a wake, and stays with its work in whichever process or turn that goes on."""

    message_id: str | None = None
    digest: str = ""  # of the prompt that came under that id
    has_deps: bool = False  # of its own
    inherits_deps: bool = False
    allowances: tuple[StoredAllowance, ...] = ()
    is_mail: bool = False  # its prompt is an inbox item, and not the user's words


NO_ORIGIN = Origin()


class Terms(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What a stored item was asked under: its recipe, and the limits that are in no budget of its own."""

    recipe: str
    max_output_tokens: int | None
    max_turns: int


class Progress(msgspec.Struct, frozen=True, gc=False):
    """How far a turn had come when it ended without an answer."""

    replies: int
    text: str
    spare_answers: dict[str, str] | None = None


class Speaker(msgspec.Struct, frozen=True, omit_defaults=True):
    """The agent that has a handle after a handoff."""

    name: str
    earlier: tuple[str, ...] = ()  # those that have had it, and may get it back
    start: Budget | None = None  # what the handle had spent when this one took over
    budget: Budget | None = None  # this agent's own, counted from there
    successor: tuple[str, str] | None = None  # who is to take over before the next model call, and why


class Spawn(Mutable, gc=False):
    """What a handle was spawned with."""

    key: str | int | None = None  # a map's job, or an item's index
    terms: Terms | None = None  # of a job's item
    nonce: str = ""  # it tells a conversation from an earlier one under the same key
    has_deps: bool = False  # of its own
    inherits_deps: bool = False  # from its runtime
    is_proxy: bool = False  # it works for its parent: for every cap, its children are the parent's and it is none
    on_spawn_done: bool = False


class Transcript(Mutable, gc=False):
    """What a handle has said and been told. `messages` is what its model is sent."""

    messages: list[Message] = []
    chars: int = 0  # the `size` of all its messages
    call_ids: set[str] | None = None  # those in `messages`; a cache that the turn fills
    soul: str | None = None  # as it stands in `messages`; `None` if the host brought a system message
    history: list[Message] | None = None  # all that was said, whatever `before_llm` did; kept only if asked for
    first_prompt: Content | None = None
    latest_prompt: Content | None = None  # the user message of the latest wake that had something to say

    def say(self, message: Message) -> None:
        self.messages.append(message)
        self.chars += size(message)
        if self.history is not None:
            self.history.append(message)

    def undo(self, letters: Sequence[Letter]) -> "Undo":
        """For a turn that begins here, and takes these items."""
        return Undo(self.messages, len(self.messages), letters, len(self.history or ()))

    def replace(self, messages: list[Message]) -> None:
        self.messages = messages
        self.chars = sum(map(size, messages))
        self.call_ids = None


class Budgets(Mutable, gc=False):
    """Where a handle's caps come from."""

    given: Budget = NO_BUDGET  # by the host, for this handle
    defined: Budget = NO_BUDGET  # by the code, which a deploy may change
    message: Budget = NO_BUDGET  # by the host, for a conversation's latest message
    message_start: Budget | None = None  # what had been spent when that message came
    extra: Budget = NO_BUDGET  # added since
    allowances: Sequence[StoredAllowance] = ()


class Spend(Mutable, gc=False):
    """What a handle has used."""

    turns: int = 0
    own_tokens: int = 0
    in_flight: Estimate | None = None  # of its model calls under way; kept only under a cap, with a store
    # The rest count the subtree.
    prompt_tokens: int = 0
    completion_tokens: int = 0
    total_tokens: int = 0
    estimated_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    priced_usd: Decimal = ZERO  # of the calls that had a price
    unpriced: bool = False  # some call had none
    estimated_usd: Decimal = ZERO
    tool_calls: int = 0
    out_of_calls: bool = False  # its `max_tool_calls` has refused one
    wall_ms: float = 0.0  # kept only under a `max_wall_ms` of its own

    @property
    def cost_usd(self) -> Decimal | None:
        return None if self.unpriced else self.priced_usd

    def usage(self) -> Usage:
        """What its subtree has been billed."""
        return Usage(
            self.prompt_tokens,
            self.completion_tokens,
            self.total_tokens,
            cache_read_tokens=self.cache_read_tokens,
            cache_write_tokens=self.cache_write_tokens,
            reasoning_tokens=self.reasoning_tokens,
            cost=None if self.unpriced else self.priced_usd,
        )


class Undo(Mutable, gc=False):
    """How to take back a turn that is interrupted before its first reply."""

    # The transcript is reset to `before[:mark]`, and the items that the turn took return to the inbox.
    before: list[Message]
    mark: int
    letters: Sequence[Letter]
    history_mark: int = 0
    keeps_prompt: bool = False  # its prompt counts as accepted, so that it is not undone
    late_results: Message | None = None  # the message with those results, which an interrupt must not erase


class Draft(Mutable, gc=False):
    """A turn's answer so far."""

    text: str = ""
    final: bool = False  # `text` is an answer, which only the completion gate can still send back
    delivered: bool = False  # and it came through `final_result`
    cut: str | None = None  # the provider's limit on the last reply
    rejections: int = 0
    invalid_outputs: int = 0
    asked_again_at: int = 0  # the reply that makes up for an empty reply


class Approval(Mutable):
    """What has been asked about a call, and answered."""

    asked: Request | None = None  # its latest, open or not
    shown: dict[str, Any] | None = None  # the arguments in that request: after a yes, exactly these run
    shown_in_full: bool = False  # requests of format 1 lack the function's own defaults
    edited: bool = False  # `args` are an approver's
    asks_itself: bool = False  # the request is the tool's own, not a gate's
    gate_answer: Answer | None = None
    own_answer: Answer | None = None
