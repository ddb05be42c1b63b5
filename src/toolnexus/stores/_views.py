"""Read-only views of a stored run. Reading them needs neither the agents' code nor the run's lock."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal

import attrs

from .._base import _records as records
from .._base._inbox import InboxItem
from .._base._media import text_of
from .._base._messages import Message
from .._base._results import Answer, Request, ToolResult
from .._base._state import AgentState, Call, Content, Kind, RunState, State, Status, is_for_host
from ._codec import replay
from ._titles import title_of


@attrs.frozen
class RunInfo:
    """A summary of one stored run. Times are in seconds since the epoch.

    `status` is "running" during a turn, and otherwise "pending" while a request is open. Failing both, it is the status
    of the last turn, or "idle" before the first turn.

    `owned` says that a live process has the run open. A run that is "running" but not `owned` has lost its process, and
    can be continued.

    `title` is the first line of the run's first prompt. In a list of runs it is set only with `titles=True`.
    """

    run_id: str
    status: str
    created: float
    updated: float
    owned: bool
    title: str | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class Spend:
    """The tokens and dollars spent so far from an allowance."""

    tokens: int = 0
    cost_usd: Decimal = Decimal(0)


class _Listed:
    """An entry that knows where it stood in a list, so that the next page can follow it even once it has gone."""

    __slots__ = ("_place",)  # not a field, which would show in `attrs.asdict`


@attrs.frozen
class OpenRequest(_Listed):
    """An open request, with the id of the run to resume with the answer."""

    run_id: str
    request: Request


@attrs.frozen
class Span:
    """A period of work: a tool call, or a turn if `tool` is `None`. Parking ends a span, and resuming starts another.

    For a turn, `status` is the status of its result. For a tool call, it is "done", "error", "pending" or "unknown".
    `status` and `end` are `None` if the work is still in progress, or was when its process died.

    For a turn, the fields that end in `_before` are what the handle's subtree had spent when the span began, estimates
    included. `resumed` says that it goes on with a turn that had parked.
    """

    start: float
    tool: str | None = None
    end: float | None = None
    status: str | None = None
    tokens_before: int = attrs.field(default=0, kw_only=True, eq=False)
    cost_usd_before: Decimal | None = attrs.field(default=None, kw_only=True, eq=False)
    tool_calls_before: int = attrs.field(default=0, kw_only=True, eq=False)
    resumed: bool = attrs.field(default=False, kw_only=True, eq=False)


@attrs.frozen(kw_only=True)
class StoredCall:
    """A tool call: its `ctx.call_id`, the answers that its requests got, and its result once it has one.

    A deferred call has its real result here, where the transcript only says that the call waits.
    """

    call_id: str
    answers: tuple[Answer, ...]
    result: ToolResult | None


@attrs.frozen(kw_only=True)
class StoredHandle:
    """One handle of a stored run.

    `agent` is the agent that it was spawned as, and `speaker` the one that has it now, which a handoff changes.
    `status`, `text` and `limit` come from the handle's last result, and `error` names its exception's class.

    `created` is when it was spawned. `prompt` is the text of its first prompt, and
    `content` is that prompt as message content, with its media. `key` is the job name of a map, or the index of an
    item, and `recipe` is what a job's item was asked under. `requests` are the handle's own open requests,
    including deferred ones.

    `total_tokens`, `estimated_tokens` and `cost_usd` count the handle's subtree; the cost is `None` if any call had no
    price. `usage` has the fields of `TokenUsage`, by name.

    `messages` is the transcript as the model last saw it. `history` also has the messages that a compactor removed.
    `calls` has the handle's own tool calls by their ids in the transcript, and `tool_calls` counts its subtree's.
    `inbox` has the mail and steering text that the model has yet to read.
    """

    id: str
    agent: str
    kind: Kind
    state: State
    status: Status | None
    text: str
    limit: str | None
    prompt: str | None
    key: str | int | None
    turns: int
    own_tokens: int
    total_tokens: int
    estimated_tokens: int
    messages: tuple[Message, ...] = attrs.field(repr=False)
    requests: tuple[Request, ...]
    spans: tuple[Span, ...] = attrs.field(repr=False)
    children: tuple["StoredHandle", ...] = attrs.field(repr=False)
    cost_usd: Decimal | None = None
    background: bool = False
    history: tuple[Message, ...] = attrs.field(default=(), repr=False)
    content: Content | None = attrs.field(default=None, repr=False)
    usage: Mapping[str, int] = attrs.Factory(dict)
    estimated_usd: Decimal = Decimal(0)
    recipe: str | None = None
    speaker: str = ""
    tool_calls: int = 0
    created: float = 0
    error: str | None = None
    calls: Mapping[str, StoredCall] = attrs.field(factory=dict, repr=False)
    inbox: tuple[InboxItem, ...] = attrs.field(default=(), repr=False)


# attrs gives `__init__` a copy of this module's names from before the class, where `get_type_hints` would not find it.
StoredHandle.__init__.__annotations__["children"] = tuple[StoredHandle, ...]


@attrs.frozen
class RunView(RunInfo):
    """A stored run with its tree. `handles` lists every handle under `root`, each parent before its children."""

    root: StoredHandle
    handles: tuple[StoredHandle, ...] = attrs.field(repr=False)


class _Timeline:
    """One handle's spans, and its tool calls with their answers."""

    def __init__(self) -> None:
        self.created = 0.0
        self.spans: list[Span] = []
        self.background = False  # the state forgets this when a task is deferred
        self._open: dict[int | None, int] = {}  # places in `spans`, by the call's index, and `None` for the turn
        self.calls: list[Call] = []
        self.answers: dict[str, list[Answer]] = {}  # by the call's id
        self._asked_by: dict[str, str] = {}  # the call's id, by the request's

    def note(self, at: float, agent: AgentState, record: records.Record) -> None:
        match record:
            case records.Began() | records.Resumed() | records.Reopened():
                self._start(None, _turn_span(at, agent, resumed=isinstance(record, records.Resumed)))
            case records.Replied() if agent.turn and record.message.get("tool_calls"):
                self.calls += agent.turn.calls
            case records.Answered(answer=answer) if answer.id in self._asked_by:
                self.answers.setdefault(self._asked_by[answer.id], []).append(answer)
            case records.Started(call=call) if agent.turn:
                self._start(call, Span(at, agent.turn.calls[call].name))
            case records.Asked(call=call) if agent.turn:
                self._asked_by[record.request.id] = agent.turn.calls[call].id
                self._end(call, at, "pending")
            case records.Finished(call=call, result=result):
                self._end(call, at, "unknown" if result == records.UNKNOWN else "error" if result.is_error else "done")
            case records.Parked():
                for key in list(self._open):
                    self._end(key, at, "pending")
            case records.Ended(outcome=outcome):
                for key in list(self._open):
                    self._end(key, at, outcome.status if key is None else "unknown")

    def _start(self, key: int | None, span: Span) -> None:
        if key not in self._open:
            self._open[key] = len(self.spans)
            self.spans.append(span)

    def _end(self, key: int | None, at: float, status: str) -> None:
        if (place := self._open.pop(key, None)) is not None:
            self.spans[place] = attrs.evolve(self.spans[place], end=at, status=status)


def _turn_span(at: float, agent: AgentState, *, resumed: bool) -> Span:
    return Span(
        at,
        tokens_before=agent.total_tokens + agent.estimated_tokens,
        cost_usd_before=None if agent.cost_usd is None else agent.cost_usd + agent.estimated_usd,
        tool_calls_before=agent.tool_calls,
        resumed=resumed,
    )


def view(info: RunInfo, lines: Iterable[bytes]) -> RunView:
    """Apply the records as a restore would, and freeze what comes of it."""
    root = AgentState(RunState(), None, "root", "root", "root")
    timelines: defaultdict[str, _Timeline] = defaultdict(_Timeline)
    for at, agent, record in replay(info.run_id, root, lines):
        timelines[agent.id].note(at, agent, record)
        if isinstance(record, records.Spawned):
            child = next(reversed(agent.children.values()))
            child.history, timelines[child.id].background = list(child.messages), bool(record.detached)
            timelines[child.id].created = at
    agents = list(root.subtree())
    frozen: dict[str, StoredHandle] = {}
    for agent in reversed(agents):
        children = tuple(frozen[id] for id in agent.children)
        frozen[agent.id] = _freeze(info.run_id, agent, timelines[agent.id], children)
    info = attrs.evolve(info, title=next((title_of(a.prompt) for a in agents if a.prompt is not None), None))
    return RunView(**attrs.asdict(info), root=frozen[root.id], handles=tuple(frozen[a.id] for a in agents[1:]))


def _freeze(run_id: str, agent: AgentState, timeline: _Timeline, children: tuple[StoredHandle, ...]) -> StoredHandle:
    outcome, calls = agent.outcome, [*agent.detached, *(agent.turn.calls if agent.turn else ())]
    return StoredHandle(
        id=agent.id,
        agent=agent.name,
        speaker=agent.speaker_name,
        kind=agent.kind,
        state=_state(agent),
        status=outcome.status if outcome else None,
        text=outcome.text if outcome else "",
        limit=outcome.limit if outcome else None,
        prompt=None if agent.prompt is None else text_of(agent.prompt),
        key=agent.key,
        turns=agent.turns,
        own_tokens=agent.own_tokens,
        total_tokens=agent.total_tokens,
        estimated_tokens=agent.estimated_tokens,
        messages=tuple(agent.messages),
        requests=tuple(call.request for call in calls if call.request and is_for_host(call.request)),
        spans=tuple(timeline.spans),
        children=children,
        cost_usd=agent.cost_usd,
        background=timeline.background,
        history=tuple(agent.history or ()),
        content=agent.prompt,
        usage={
            "input_tokens": agent.prompt_tokens,
            "output_tokens": agent.completion_tokens,
            "cache_read_tokens": agent.cache_read_tokens,
            "cache_write_tokens": agent.cache_write_tokens,
            "reasoning_tokens": agent.reasoning_tokens,
        },
        estimated_usd=agent.estimated_usd,
        recipe=agent.terms.recipe if agent.terms else None,
        tool_calls=agent.tool_calls,
        created=timeline.created,
        error=outcome.error if outcome else None,
        calls={
            call.id: StoredCall(
                call_id=call.unique_id(run_id, agent),
                answers=tuple(timeline.answers.get(call.id, ())),
                result=call.result,
            )
            for call in timeline.calls
        },
        inbox=tuple(item for item, _ in agent.inbox),
    )


def _state(agent: AgentState) -> State:
    if agent.closed:
        return "closed"
    if agent.turn:
        return "suspended" if agent.turn.parked else "running"
    return "queued" if agent.wakes else "idle"
