"""Everything about a run that survives a restart, as plain data. Only records change it."""

import bisect
import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, Literal, Self

import msgspec

from .._values._budget import NO_BUDGET, Budget, Estimate
from .._values._model import Usage
from .._values._results import Request, ToolResult, for_host
from ._state_parts import (
    NO_ORIGIN,
    Approval,
    Budgets,
    Content,
    Draft,
    Letter,
    Mutable,
    Origin,
    Progress,
    Spawn,
    Speaker,
    Spend,
    Transcript,
    Undo,
)

BLOCKED = "blocked"  # the limit of a text that a check has refused

State = Literal["idle", "queued", "running", "suspended", "closed"]
Status = Literal["done", "pending", "incomplete", "interrupted", "closed", "timeout", "error"]

# Who an agent belongs to: the host (`spawn`), a host's call (`run`, a map's item) or a tool call.
Kind = Literal["root", "map", "spawned", "called", "delegated"]
RunKind = Literal["call", "runtime", "conversation"]  # what opened a run: `Agent.run`, `AgentRuntime` or a message
GROUPS = ("root", "map")  # these only hold agents, and take no turns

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
    approval: Approval = msgspec.field(default_factory=Approval)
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
        return f"{run_id}:{agent.id}:{self.number}{agent.spawn.nonce}"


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

    undo: Undo
    body: str | None = None  # the name of what it runs in place of its agent's own body

    replies: int = 0
    answer: Draft = msgspec.field(default_factory=Draft)
    calls: Sequence[Call] = ()  # of the last reply, until all have results
    unfinished: int = 0
    offered: Sequence[str] | None = None  # the tools that `before_llm` left to the last reply
    refused: bool = False  # a call went past `max_tool_calls`
    submitted: tuple[str, Estimate] | None = None  # the ticket of a model call in a batch, and its least cost
    parked: bool = False
    stop: Outcome | None = None  # told to end like this
    requests: Sequence[Asking] = ()  # its own open ones and those of the turns that it delegated, in call order

    crashes: int = 0  # how often a process has died in it, since a tool last gave a result
    set_aside: bool = False  # it was paused on purpose, by leaving the runtime
    late: bool = False  # `calls` are deferred calls, whose results the model gets as inbox items

    # The answers that its proxies had got when they failed, by their steps' keys and recipes. Another may take them.
    spare_answers: dict[str, str] | None = None

    # Background tasks, by id, and the results that the model has not had yet, by number.
    side_steps: dict[str, Call] | None = None
    active_side_steps: int = 0  # their wakes that have no result yet
    unread: dict[int, tuple[str, Outcome]] | None = None
    results: int = 0

    # Not recorded: a restore works these out.
    ready: Sequence[Call] = ()  # the calls that would get further if they were entered now
    ready_side_steps: Sequence[Call] = ()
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
            self.ready_side_steps = extended(self.ready_side_steps, [call])
        else:
            self.ready = extended(self.ready, [call])

    def has_ready_calls(self) -> bool:
        return bool(self.ready_side_steps) or any(call.result is None for call in self.ready)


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


class Latest(Mutable):
    """What a handle keeps from one wake to the next."""

    origins: Sequence[Origin] = ()  # of its latest wake, or of the steps that it took up, which share its result
    answered: Sequence[str] = ()  # the digests of the latest answers in its chain of delegation
    unfinished: Progress | None = None  # of its latest turn, if that can be reopened
    calls_made: Sequence[Call] = ()  # by the latest turn
    numbered: int = 0  # calls
    wakes_ended: int = 0
    lacks_answers: bool = False  # a job's


class AgentState(Mutable):
    """One handle of the tree."""

    run: RunState
    parent: Self | None
    id: str
    name: str
    kind: Kind
    children: dict[str, Self] = {}
    spawn: Spawn = msgspec.field(default_factory=Spawn)
    transcript: Transcript = msgspec.field(default_factory=Transcript)
    budgets: Budgets = msgspec.field(default_factory=Budgets)
    spend: Spend = msgspec.field(default_factory=Spend)
    latest: Latest = msgspec.field(default_factory=Latest)

    speaker: Speaker | None = None
    budget: Budget = NO_BUDGET  # the tightest of its `budgets` and its speaker's
    call: Call | None = None  # the parent's, for a delegated child
    closing: bool = False  # the host has asked to close it
    closed: str | None = None  # the reason

    inbox: Sequence[Letter] = ()
    wakes: Sequence[Content | None] = ()  # prompts that wait
    turn: Turn | None = None
    plan: Plan | None = None
    detached: Sequence[Call] = ()  # the steps that have outlived their turns
    outcome: Outcome | None = None

    spawned: int = 0
    started: int = 0  # the children that count against its `max_children`
    open_children: int = 0

    def __post_init__(self) -> None:
        self.run.agents[self.id] = self

    @property
    def parked(self) -> bool:
        return self.turn is not None and self.turn.parked

    @property
    def origin(self) -> Origin:
        return self.latest.origins[0] if self.latest.origins else NO_ORIGIN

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
        return self.parent if self.spawn.is_proxy and self.parent else self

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
        return self.plan is not None and self.spawn.terms is not None

    def receipt(self, digest: str = "", left_out: bool = False) -> Receipt:
        requests = [asking.request.id for asking in self.turn.requests] if self.turn else []
        counts = self.spend.turns, self.spend.own_tokens, self.spend.estimated_tokens
        outcome = self.outcome or Outcome("interrupted")
        if self.speaker and not outcome.agent:
            outcome = msgspec.structs.replace(outcome, agent=self.speaker.name)
        return Receipt(outcome, requests, *counts, self.spend.usage(), digest, left_out)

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
        if self.transcript.history is not None and self.parent is None:
            child.transcript.history = []
        return child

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
