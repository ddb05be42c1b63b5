"""Everything about a run that survives a restart, as plain data. Only the records in `_records.py` change it."""

import bisect
import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from decimal import Decimal
from operator import attrgetter
from typing import Any, Literal, Self

import msgspec

from ._budget import NO_BUDGET, Budget, Estimate
from ._inbox import InboxItem
from ._messages import Message, Usage, size
from ._results import Answer, Request, ToolResult, for_host

ZERO = Decimal(0)
BLOCKED = "blocked"  # the limit of a text that a check has refused

State = Literal["idle", "queued", "running", "suspended", "closed"]
Status = Literal["done", "pending", "incomplete", "interrupted", "closed", "timeout", "error"]

# Who an agent belongs to: the host (`spawn`), a host's call (`run`, a map's item) or a tool call.
Kind = Literal["root", "map", "spawned", "called", "delegated"]
RunKind = Literal["call", "runtime", "conversation"]  # what opened a run: `Agent.run`, `AgentRuntime` or a message
GROUPS = ("root", "map")  # these only hold agents, and take no turns
Content = str | list[dict[str, Any]]  # of a message: text, or parts with images and documents among them
Letter = tuple[InboxItem, bool]  # an item, and whether it steers
StoredAllowance = tuple[str, int | None, Decimal | None]  # a name, spelled in ASCII, with its caps

# Who holds a step until it has its result. A reply awaits its calls. A step that is detached gives its result as mail.
# It is held by the turn, which it runs beside, or by the handle, until a later turn takes it up. A body that plans its
# own steps awaits each by itself, and keeps the result out of the transcript.
Holder = Literal["reply", "turn", "handle", "body"]
StepKind = Literal["run", "call", "ask", "receive", "sleep", "now"]

# The kinds of request that the runtime answers itself, when the time or an inbox item has come. No host sees them.
TIMER, MAIL = "toolnexus.timer", "toolnexus.mail"
UNKNOWN_OUTCOME = "unknown_outcome"  # the kind that asks whether a cut call is to run again


def is_for_host(request: Request) -> bool:
    return request.kind not in (TIMER, MAIL)


def digest_of(value: object) -> str:
    """A short name for a value that JSON can hold, the same in every process."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]


class Mutable(msgspec.Struct, eq=False):
    """An object with an identity. A Struct is made in C, several times faster than any class with an `__init__`."""

    __repr__ = object.__repr__


class Outcome(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """How a wake ended. `error` is the name of the exception's type. `agent` is set once there are handoffs."""

    status: Status
    text: str = ""
    limit: str | None = None
    error: str | None = None
    agent: str = ""
    is_text: bool = False  # a typed answer is this very string, and not what it would be as JSON

    def for_caller(self) -> str:
        """As the model that delegated reads it."""
        if self.status == "done":
            return self.text
        limit = f"stopped at the limit {self.limit}. " if self.limit else ""
        return f"[{self.status}] {limit}{self.text}".rstrip()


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


class Call(Mutable):
    """One tool call, from the reply that made it to its result."""

    number: int  # among all calls of its agent
    index: int  # in its reply
    id: str
    name: str
    arguments: str
    agent: str = ""  # that made it, if its handle has had a handoff. The call stays with that agent

    admitted: bool = False  # counted against `max_tool_calls`
    vetted: bool = False  # `before_tool` has run, which it does only once
    args: dict[str, Any] | None = None  # what `before_tool` put in place of `arguments`
    request: Request | None = None  # open
    asked: Request | None = None  # its latest, open or not
    shown: dict[str, Any] | None = None  # the arguments in that request: after a yes, exactly these run
    shown_in_full: bool = False  # requests of format 1 lack the function's own defaults
    edited: bool = False  # `args` are an approver's
    asks_itself: bool = False  # the request is the tool's own, not a gate's
    gate_answer: Answer | None = None
    own_answer: Answer | None = None
    started: bool = False
    children: Sequence["AgentState"] = ()
    result: ToolResult | None = None
    held_by: Holder = "reply"
    detached_id: str | None = None  # of the detached step that it has started
    keeps_child: bool = False  # its child stays open after a wake, and gives a result for each
    max_result_chars: int | None = None  # of each such result
    origin: Origin = NO_ORIGIN  # of the turn that it has outlived
    follows: int | None = None  # the number of the step that such a one must not overtake

    # Not recorded, since they hold for one process only.
    ready: bool = True  # it is in its turn's `ready`, or about to be entered
    inline: bool = False  # a `wait_for` has its request
    collects: Sequence[int] = ()  # the results of background tasks that are in its output

    def unique_id(self, run_id: str, agent: "AgentState") -> str:
        """`ctx.call_id`: it names this call and no other, also after a restart."""
        return f"{run_id}:{agent.id}:{self.number}{agent.nonce}"


class PlannedCall(Call):
    """A step of a `Plan`. It keeps its child and its result for as long as the plan lasts."""

    key: str = ""
    kind: StepKind = "call"
    recipe: str = ""
    due: float | None = None
    place: int | None = None  # of its result, in `Plan.results`
    given_up_after: float | None = None  # seconds, if the body has cancelled it
    is_to_be_retried: bool = False
    was_cut: bool = False  # its result only says that it was stopped

    @property
    def has_result(self) -> bool:
        """Whether it has one that the body is to be given."""
        return self.result is not None and not self.is_to_be_retried and self.given_up_after is None


class Plan(Mutable):
    """The steps that a body has asked for. It outlasts a turn that fails, so that the turn can be reopened."""

    steps: list[PlannedCall] = []
    results: list[PlannedCall] = []  # in the order in which they came
    reusable: Any = None  # not recorded: what it can take over from an earlier run


class Asking(Mutable):
    """An open request, and the call that it holds up."""

    request: Request
    agent: "AgentState"
    call: Call
    place: list[int]  # it sorts the requests of a delegation tree into call order
    copy: Request | None = None
    has_timer: bool = False

    def held_up(self) -> list[Call]:
        """The steps that wait for it, from its own call up."""
        return [self.call, *(link.call for link in self.agent.delegation_chain() if link.call)]

    def for_results(self) -> Request:
        """The host's copy. Results share it until somebody edits it, or each would copy every open request."""
        if self.copy is None or self.copy.args != self.request.args:
            self.copy = for_host(self.request)
        return self.copy


class Turn(Mutable):
    """One wake's work so far. A parked turn is nothing more than this."""

    # To undo the turn, the transcript is reset to `before[:mark]`, and the items that it took return to the inbox.
    before: list[Message]
    mark: int
    letters: Sequence[Letter]
    history_mark: int = 0
    body: str | None = None  # the name of what it runs in place of its agent's own body
    keeps_prompt: bool = False  # its prompt counts as accepted, so that it is not undone

    steps: int = 0  # replies
    text: str = ""
    calls: Sequence[Call] = ()  # of the last reply, until all have results
    unfinished: int = 0
    offered: Sequence[str] | None = None  # the tools that `before_llm` left to the last reply
    final: bool = False  # `text` is an answer, which only the completion gate can still send back
    delivered: bool = False  # and it came through `final_result`
    cut: str | None = None  # the provider's limit on the last reply
    refused: bool = False  # a call went past `max_tool_calls`
    rejections: int = 0
    submitted: tuple[str, Estimate] | None = None  # the ticket of a model call in a batch, and its least cost
    parked: bool = False
    stop: Outcome | None = None  # told to end like this
    requests: Sequence[Asking] = ()  # its own open ones and those of the turns that it delegated, in call order

    invalid_outputs: int = 0
    asked_again_at: int = 0  # the step that makes up for an empty reply
    crashes: int = 0  # how often a process has died in it, since a tool last gave a result
    set_aside: bool = False  # it was paused on purpose, by leaving the runtime
    late: bool = False  # `calls` are deferred calls, whose results the model gets as inbox items
    late_results: Message | None = None  # the message with those results, which an interrupt must not erase

    # The answers that its proxies had got when they failed, by their steps' keys and recipes. Another may take them.
    spare_answers: dict[str, str] | None = None

    # Background tasks, by id, and the results that the model has not had yet, by number.
    tasks: dict[str, Call] | None = None
    active_tasks: int = 0  # their wakes that have no result yet
    unread: dict[int, tuple[str, Outcome]] | None = None
    results: int = 0

    # Not recorded: a restore works these out.
    ready: Sequence[Call] = ()  # the calls that would get further if they were entered now
    ready_tasks: Sequence[Call] = ()
    was_cut: bool = False  # it was left unfinished, and has not run since

    @property
    def is_suspended(self) -> bool:
        """Whether it is parked and can still go on. A stopped turn stays `parked` until it has ended."""
        return self.parked and not self.stop

    def mark_ready(self, call: Call) -> None:
        if call.ready:
            return
        call.ready = True
        if call.held_by == "turn":
            self.ready_tasks = extended(self.ready_tasks, [call])
        else:
            self.ready = extended(self.ready, [call])

    def has_ready_calls(self) -> bool:
        return bool(self.ready_tasks) or any(call.result is None for call in self.ready)


def extended(old: Sequence[Any], new: list[Any]) -> list[Any]:
    """Append in place to a field that starts out as the shared empty tuple."""
    if not isinstance(old, list):
        return new
    old += new
    return old


class Receipt(msgspec.Struct, omit_defaults=True):
    """The result of a conversation's message or of a job's item, kept for when it is asked for again."""

    outcome: Outcome
    requests: list[str]
    turns: int
    own_tokens: int
    estimated_tokens: int
    usage: Usage
    digest: str = ""  # of its prompt
    left_out: bool = False  # its turn left no trace in the transcript


class RunState(Mutable):
    """What the agents of one run share."""

    kind: RunKind | None = None  # as recorded. Ask `kind_of`, which also knows the formats that recorded none
    agents: dict[str, Any] = {}
    requests: dict[str, Asking] = {}
    working: int = 0  # turns at the top of a delegation chain that have neither ended nor parked
    last_status: str = "idle"
    has_crashed: bool = False
    has_expiring_requests: bool = False  # or ever had
    receipts: dict[str, Receipt | None] | None = None  # by message id, until a store holds them. `None` if rewound
    changed: dict[str, Request | None] | None = None  # requests opened or settled since the store last heard
    reuses: str | None = None  # the id of the run whose steps it takes over
    adopted: dict[str, str] = {}  # see the record `Adopted`
    log: Any = None  # a conversation's, which is shown each record if there is no journal to read later

    @property
    def due(self) -> float | None:
        """When parked work can next go on with nobody's help, in seconds since the epoch."""
        if not self.has_expiring_requests:
            return None
        times = (asking.request.expires_at for asking in self.requests.values())
        return min((time for time in times if time is not None), default=None)

    @property
    def status(self) -> str:
        return "running" if self.working else "pending" if self.requests else self.last_status

    def set_request(self, agent: "AgentState", call: Call, request: Request | None) -> None:
        """Open a call's request, or with `None` settle it."""
        known = request or call.request
        if known is None:
            return
        call.request, chain = request, list(agent.delegation_chain())
        turns: list[Any] = []
        for link, held_up in zip(chain, [call, *(link.call for link in chain)], strict=False):
            if not (link.turn and held_up) or held_up.held_by == "handle":
                break
            turns.append(link.turn)
        if request:
            place = [n for link in reversed(chain) if link.call for n in (link.call.index, link.number)]
            asking = self.requests[known.id] = Asking(request, agent, call, [*place, call.index])
            self.has_expiring_requests |= request.expires_at is not None
            for turn in turns:
                turn.requests = turn.requests or []
                bisect.insort(turn.requests, asking, key=attrgetter("place"))
        else:
            asking = self.requests.pop(known.id)
            for turn in turns:
                with contextlib.suppress(ValueError, AttributeError):  # a later turn than the one that delegated
                    turn.requests.remove(asking)
        if self.changed is not None and is_for_host(known):
            self.changed[known.id] = request


class AgentState(Mutable):
    """One handle of the tree."""

    run: RunState
    parent: Self | None
    id: str
    name: str
    kind: Kind
    children: dict[str, Self] = {}
    messages: list[Message] = []

    lacks_answers: bool = False  # a job's
    speaker: Speaker | None = None
    soul: str | None = None  # as it stands in `messages`; `None` if the host brought a system message
    budget: Budget = NO_BUDGET  # the tightest of the next three and its speaker's
    given_budget: Budget = NO_BUDGET  # by the host, for this handle
    defined_budget: Budget = NO_BUDGET  # by the code, which a deploy may change
    message_budget: Budget = NO_BUDGET  # by the host, for a conversation's latest message
    budget_start: Budget | None = None  # what had been spent when that message came
    extra: Budget = NO_BUDGET  # added since
    allowances: Sequence[StoredAllowance] = ()
    call: Call | None = None  # the parent's, for a delegated child
    is_proxy: bool = False  # it works for its parent: for every cap, its children are the parent's and it is none
    key: str | int | None = None  # a map's job, or an item's index
    terms: Terms | None = None  # of a job's item
    prompt: Content | None = None  # the first
    task: Content | None = None  # the user message of the latest wake that had something to say
    nonce: str = ""  # it tells a conversation from an earlier one under the same key
    has_deps: bool = False  # of its own
    inherits_deps: bool = False  # from its runtime
    on_spawn_done: bool = False
    closing: bool = False  # the host has asked to close it
    closed: str | None = None  # the reason

    inbox: Sequence[Letter] = ()
    wakes: Sequence[Content | None] = ()  # prompts that wait
    turn: Turn | None = None
    plan: Plan | None = None
    origins: Sequence[Origin] = ()  # of its latest wake, or of the steps that it took up, which share its result
    answered: Sequence[str] = ()  # the digests of the latest answers in its chain of delegation
    detached: Sequence[Call] = ()  # the steps that have outlived their turns
    unfinished: Progress | None = None  # of its latest turn, if that can be reopened
    history: list[Message] | None = None  # all that was said, whatever `before_llm` did; kept only if asked for
    calls_made: Sequence[Call] = ()  # by the latest turn
    outcome: Outcome | None = None
    chars: int = 0  # the `size` of all its messages
    call_ids: set[str] | None = None  # those in `messages`; a cache that the turn fills

    spawned: int = 0
    started: int = 0  # the children that count against its `max_children`
    open_children: int = 0
    numbered: int = 0  # calls
    wakes_ended: int = 0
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

    def __post_init__(self) -> None:
        self.run.agents[self.id] = self

    @property
    def parked(self) -> bool:
        return self.turn is not None and self.turn.parked

    @property
    def origin(self) -> Origin:
        return self.origins[0] if self.origins else NO_ORIGIN

    @property
    def speaker_name(self) -> str:
        return self.speaker.name if self.speaker else self.name

    @property
    def next_speaker_name(self) -> str:
        return self.speaker.successor[0] if self.speaker and self.speaker.successor else self.speaker_name

    @property
    def acting_name(self) -> str:
        """Whose definition its turn needs now. That is its speaker's, unless it has another agent's calls to finish."""
        calls = (*self.turn.ready, *self.turn.calls) if self.turn else ()
        return next((call.agent or self.name for call in calls if call.result is None), self.speaker_name)

    @property
    def principal(self) -> Self:
        """The agent whose caps count its children."""
        return self.parent if self.is_proxy and self.parent else self

    @property
    def is_agent(self) -> bool:
        return self.kind not in GROUPS

    @property
    def is_active(self) -> bool:
        """Whether any wake of this agent has no final result yet."""
        return bool(self.turn or self.wakes)

    @property
    def is_failed_item(self) -> bool:
        """Whether it is a job's item whose plan the job's next run goes on with, so that it must not be forgotten."""
        return self.plan is not None and self.terms is not None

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

    def receipt(self, digest: str = "", left_out: bool = False) -> Receipt:
        requests = [asking.request.id for asking in self.turn.requests] if self.turn else []
        counts = self.turns, self.own_tokens, self.estimated_tokens
        outcome = self.outcome or Outcome("interrupted")
        if self.speaker and not outcome.agent:
            outcome = msgspec.structs.replace(outcome, agent=self.speaker.name)
        return Receipt(outcome, requests, *counts, self.usage(), digest, left_out)

    def steps_to_take_up(self) -> list[Call]:
        """The detached steps that wait for no answer any more."""
        waiting = set()
        for call in self.detached:
            if (
                call.request
                or call.follows in waiting
                or are_parked([each for each in call.children if each.is_active])
            ):
                waiting.add(call.number)
        return [call for call in self.detached if call.number not in waiting]

    @property
    def number(self) -> int:
        """Its place among its parent's children, from 1."""
        return int(self.id.rpartition(".")[2])

    def add_child(self, name: str, kind: Kind) -> Self:
        self.spawned += 1
        self.open_children += 1
        child = type(self)(self.run, self, f"{self.id}/{name}.{self.spawned}", name, kind)
        self.children[child.id] = child
        if self.history is not None and self.parent is None:
            child.history = []
        return child

    def say(self, message: Message) -> None:
        self.messages.append(message)
        self.chars += size(message)
        if self.history is not None:
            self.history.append(message)

    def replace_transcript(self, messages: list[Message]) -> None:
        self.messages = messages
        self.chars = sum(map(size, messages))
        self.call_ids = None

    def subtree(self) -> Iterator[Self]:
        """Itself and all below it, parents first."""
        stack = [self]
        while stack:
            agent = stack.pop()
            yield agent
            stack += reversed(agent.children.values())

    def inbox_holders(self) -> Iterator[Self]:
        """Whose mail a workflow receives: its own, and that of the workflows which have it as a step."""
        return itertools.takewhile(lambda agent: agent.plan, self.delegation_chain())

    def delegation_chain(self) -> Iterator[Self]:
        """Itself, the agent that delegated to it, and so on up to one that nobody delegated to."""
        agent = self
        yield agent
        while agent.call and agent.parent:
            agent = agent.parent
            yield agent


def are_parked(agents: Sequence[AgentState]) -> bool:
    """Whether there are any, and none of them can go on without an answer."""
    turns = [agent.turn for agent in agents]
    return bool(turns) and all(turn and turn.is_suspended and not turn.has_ready_calls() for turn in turns)
