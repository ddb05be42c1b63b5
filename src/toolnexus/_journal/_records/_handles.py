"""The records of a handle's life: its children, its definition, its mail and its end."""

import msgspec

from ..._values._budget import NO_BUDGET, Budget
from ..._values._inbox import InboxItem
from ..._values._model import Message
from .._changes import filed, set_budget, turn_of, with_soul
from .._state import AgentState, Call, Kind, RunKind, extended
from .._state_parts import Content, Spawn, Terms
from ._calls import UNKNOWN
from ._record import Record


class Claimed(Record, tag="run"):
    """What kind of run this is. It follows the root's first child, and comes again if a conversation takes over."""

    kind: RunKind

    def apply(self, agent: AgentState) -> None:
        agent.run.kind = self.kind


class Spawned(Record, tag="child"):
    """The agent has a new child. `call` is the index of the open call that delegated to it.

    `prompt` is given for a job's item that continues from the `messages` of an earlier try. `budget` is the host's and
    `defined` the code's; format 1 has both in `budget`. A system message is the agent's soul, unless it is `foreign`.

    With `detached`, the child gets a step of its own, beside the turn. That names the tool which can run the child, for
    when a later turn takes the step up.
    """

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
    detached: str | None = None
    nonce: str = ""
    max_result_chars: int | None = None  # of a detached child, as its parent reads it
    terms: Terms | None = None
    inherits_deps: bool = False
    is_proxy: bool = False

    def apply(self, agent: AgentState) -> None:
        child = agent.add_child(self.name, self.kind)
        nonce = self.nonce or agent.spawn.nonce
        child.spawn = Spawn(self.key, self.terms, nonce, self.has_deps, self.inherits_deps, self.is_proxy)
        child.transcript.first_prompt = self.prompt
        agent.principal.started += not self.is_proxy
        if self.budget or self.defined:
            set_budget(child, self.budget or NO_BUDGET, self.defined or NO_BUDGET)
        for message in self.messages:
            child.transcript.say(message)
        if not self.foreign:
            child.transcript.soul = (
                self.messages[0]["content"] if self.messages and self.messages[0]["role"] == "system" else ""
            )
        if self.call is None:
            if self.kind == "delegated":  # by a hook. No call will be entered again for it, so it gets a finished one
                child.call = Call(0, 0, "", "", "", result=UNKNOWN)
            return
        turn = turn_of(agent)
        call = turn.calls[self.call]
        if self.detached:
            call.detached_id = id = child.id.rpartition("/")[2]
            arguments = msgspec.json.encode({"agent": self.name, "prompt": ""}).decode()
            call = Call(call.number, call.index, id, self.detached, arguments, call.agent)
            call.admitted = call.vetted = call.started = True
            call.held_by, call.keeps_child, call.ready, call.max_result_chars = (
                "turn",
                True,
                False,
                self.max_result_chars,
            )
            turn.side_steps = turn.side_steps or {}
            turn.side_steps[id] = call
        child.call, call.children = call, extended(call.children, [child])


class Redefined(Record, tag="redefined"):
    """The code that restored the agent has another soul or another budget than the code before."""

    soul: str | None = None
    budget: Budget | None = None

    def apply(self, agent: AgentState) -> None:
        if self.budget:
            set_budget(agent, agent.budgets.given, self.budget)
            agent.spend.out_of_calls = False
        if self.soul is None:
            return
        if turn := agent.turn:
            turn.undo.before = with_soul(turn.undo.before[: turn.undo.mark], agent.transcript.soul, self.soul)
            turn.undo.mark = len(turn.undo.before)
        agent.transcript.replace(with_soul(agent.transcript.messages, agent.transcript.soul, self.soul))
        if agent.transcript.history is not None:
            length, agent.transcript.history = (
                len(agent.transcript.history),
                with_soul(agent.transcript.history, agent.transcript.soul, self.soul),
            )
            if turn:
                turn.undo.history_mark += len(agent.transcript.history) - length
        agent.transcript.soul = self.soul


class OnSpawnDone(Record, tag="greeted"):
    """`on_spawn` has run."""

    def apply(self, agent: AgentState) -> None:
        agent.spawn.on_spawn_done = True


class Closing(Record, tag="closing"):
    """The host has asked to close the agent's subtree. If the process dies first, a restore finishes that."""

    def apply(self, agent: AgentState) -> None:
        agent.closing = True


class Closed(Record, tag="closed"):
    reason: str

    def apply(self, agent: AgentState) -> None:
        agent.closed = self.reason
        if agent.parent:
            agent.parent.open_children -= 1


class Posted(Record, tag="posted"):
    item: InboxItem
    steer: bool = False

    def apply(self, agent: AgentState) -> None:
        agent.inbox = filed(agent.inbox, (self.item, self.steer))


class JobProgress(Record, tag="job_progress"):
    """Whether this job still lacks answers, which keeps its run from `prune`."""

    lacks_answers: bool

    def apply(self, agent: AgentState) -> None:
        agent.latest.lacks_answers = self.lacks_answers


class Adopted(Record, tag="adopted"):
    """A job's items that recorded no recipe, and have this soul, count as asked under this recipe."""

    soul: str
    recipe: str

    def apply(self, agent: AgentState) -> None:
        agent.run.adopted[f"{agent.id} {self.soul}"] = self.recipe
