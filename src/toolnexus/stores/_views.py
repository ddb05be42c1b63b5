"""Read-only views of a stored run. Reading them needs neither the agents' code nor the run's lock."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal

import attrs

from .._journal import _records as records
from .._journal._codec import replay
from .._journal._state import AgentState, Kind, RunState, State, Status, is_for_host
from .._journal._state_parts import Content
from .._values._inbox import InboxItem
from .._values._media import text_of
from .._values._model import Message
from .._values._results import Request
from ._timeline import Span, StoredCall, StoredStep, Timeline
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


@attrs.frozen(kw_only=True)
class StoredHandle:
    """One handle of a stored run.

    `agent` is the agent that it was spawned as, and `speaker` the one that has it now, which a handoff changes.
    `status`, `text` and `limit` come from the handle's last result, and `error` names its exception's class.
    `is_text` says that a workflow has returned `text` itself, and not a value that has it as its JSON.

    `created` is when it was spawned. `prompt` is the text of its first prompt, and
    `content` is that prompt as message content, with its media. `key` is the job name of a map, or the index of an
    item, and `recipe` is what a job's item was asked under. `requests` are the handle's own open requests,
    including deferred ones.

    `total_tokens`, `estimated_tokens` and `cost_usd` count the handle's subtree; the cost is `None` if any call had no
    price. `usage` has the fields of `TokenUsage`, by name.

    `messages` is the transcript as the model last saw it. `history` also has the messages that a compactor removed.
    `calls` has the handle's own tool calls by their ids in the transcript, and `tool_calls` counts its subtree's.
    `inbox` has the mail and steering text that the model has yet to read. `steps` are a workflow's, which no
    transcript has, in the order in which it asked for them. They are in `calls` too.

    `kind` is "root", "map", "spawned" (by `rt.spawn`, or as a conversation), "called" (by `run` or a map) or
    "delegated" (by another agent). `background` says that it is a background task. `spans` time its turns and tool
    calls.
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
    is_text: bool = False
    steps: tuple[StoredStep, ...] = attrs.field(default=(), repr=False)


# attrs gives `__init__` a copy of this module's names from before the class, where `get_type_hints` would not find it.
StoredHandle.__init__.__annotations__["children"] = tuple[StoredHandle, ...]


@attrs.frozen
class RunView(RunInfo):
    """A stored run with its tree. `handles` lists every handle under `root`, each parent before its children."""

    root: StoredHandle
    handles: tuple[StoredHandle, ...] = attrs.field(repr=False)


def view(info: RunInfo, lines: Iterable[bytes]) -> RunView:
    """Apply the records as a restore would, and freeze what comes of it."""
    root = AgentState(RunState(), None, "root", "root", "root")
    timelines: defaultdict[str, Timeline] = defaultdict(Timeline)
    for at, agent, record in replay(info.run_id, root, lines):
        timelines[agent.id].note(at, agent, record)
        if isinstance(record, records.Spawned):
            child = next(reversed(agent.children.values()))
            child.transcript.history, timelines[child.id].background = (
                list(child.transcript.messages),
                bool(record.detached),
            )
            timelines[child.id].created = at
    agents = list(root.subtree())
    frozen: dict[str, StoredHandle] = {}
    for agent in reversed(agents):
        children = tuple(frozen[id] for id in agent.children)
        frozen[agent.id] = _freeze(info.run_id, agent, timelines[agent.id], children)
    info = attrs.evolve(
        info,
        title=next(
            (title_of(a.transcript.first_prompt) for a in agents if a.transcript.first_prompt is not None), None
        ),
    )
    return RunView(**attrs.asdict(info), root=frozen[root.id], handles=tuple(frozen[a.id] for a in agents[1:]))


def _freeze(run_id: str, agent: AgentState, timeline: Timeline, children: tuple[StoredHandle, ...]) -> StoredHandle:
    outcome, calls = agent.outcome, [*agent.detached, *(agent.turn.calls if agent.turn else ())]
    stored = timeline.stored_calls(run_id, agent)
    return StoredHandle(
        id=agent.id,
        agent=agent.name,
        speaker=agent.speaker_name,
        kind=agent.kind,
        state=_state(agent),
        status=outcome.status if outcome else None,
        text=outcome.text if outcome else "",
        limit=outcome.limit if outcome else None,
        prompt=None if agent.transcript.first_prompt is None else text_of(agent.transcript.first_prompt),
        key=agent.spawn.key,
        turns=agent.spend.turns,
        own_tokens=agent.spend.own_tokens,
        total_tokens=agent.spend.total_tokens,
        estimated_tokens=agent.spend.estimated_tokens,
        messages=tuple(agent.transcript.messages),
        requests=tuple(call.request for call in calls if call.request and is_for_host(call.request)),
        spans=tuple(timeline.spans),
        children=children,
        cost_usd=agent.spend.cost_usd,
        background=timeline.background,
        history=tuple(agent.transcript.history or ()),
        content=agent.transcript.first_prompt,
        usage={
            "input_tokens": agent.spend.prompt_tokens,
            "output_tokens": agent.spend.completion_tokens,
            "cache_read_tokens": agent.spend.cache_read_tokens,
            "cache_write_tokens": agent.spend.cache_write_tokens,
            "reasoning_tokens": agent.spend.reasoning_tokens,
        },
        estimated_usd=agent.spend.estimated_usd,
        recipe=agent.spawn.terms.recipe if agent.spawn.terms else None,
        tool_calls=agent.spend.tool_calls,
        created=timeline.created,
        error=outcome.error if outcome else None,
        is_text=bool(outcome and outcome.is_text),
        calls=stored,
        steps=tuple(call for call in stored.values() if isinstance(call, StoredStep)),
        inbox=tuple(item for item, _ in agent.inbox),
    )


def _state(agent: AgentState) -> State:
    if agent.closed:
        return "closed"
    if agent.turn:
        return "suspended" if agent.turn.parked else "running"
    return "queued" if agent.wakes else "idle"
