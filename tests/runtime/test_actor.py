"""The actor alone, with no event loop: every message in every state that messages can lead to."""

import ast
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from toolnexus import Answer, Request
from toolnexus._actor import _machine, _owner
from toolnexus._actor import _messages as m
from toolnexus._actor._machine import CLOSED, CLOSING, ENDING, FINALISING, IDLE, QUEUED, REPORTING, RUNNING, Actor
from toolnexus._definitions._options import Options
from toolnexus._definitions._settings import Settings
from toolnexus._journal import _records as records
from toolnexus._journal._records._plans import ChildReopened
from toolnexus._journal._state import AgentState, Outcome, RunState
from toolnexus._values._errors import HandleStateError, InboxFull, SpawnError, UnknownRequest
from toolnexus._values._inbox import InboxItem
from toolnexus.agents import agent

KINDS = {"HOST": "spawned", "CALL": "called", "KEPT_CALL": "called", "CALLS": "map"}
OWNERS = [name for name, value in vars(_owner).items() if isinstance(value, _owner.Owner)]
CORE = "_journal", "_actor", "_budgets", "_runtime", "_turn", "_bodies", "_host"
QUICK = "CALL", "STEP"
DEFINITION = agent("a", does="acts", on_close=print).registry()["a"]
SETTINGS = Settings(Options(inbox_cap=1), ())
REPLY = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "pay", "arguments": "{}"}}]}
# These may be refused.
VERBS = m.Spawn | m.Reopen | m.Wake | m.Post | m.Interrupt | m.Answer | m.Detach | m.Resume | m.CallbackStarted


class Rig:
    """One actor, and the books of a runner that carries out its effects."""

    def __init__(self, owner):
        parent = AgentState(RunState(), None, "root", "root", "root")
        kind = KINDS.get(owner, "delegated")
        if kind == "delegated":
            for record in records.Woken("go"), records.Began(), records.Replied(REPLY):
                record.apply(parent)
        detached = "task" if "DETACHED" in owner else None
        records.Spawned("a", kind, call=0 if kind == "delegated" else None, detached=detached).apply(parent)
        [self.agent] = parent.children.values()
        self.actor = Actor(
            self.agent, getattr(_owner, owner), SETTINGS.for_child(None if kind == "map" else DEFINITION)
        )
        self.unresolved, self.requested, self.slots, self.on_close_runs = [], None, 0, 0
        if self.actor.owner.is_call:
            self.send(m.Wake("go"))

    def send(self, message):
        before = self.actor.phase, self.actor.state
        effects = self.actor.receive(message)
        self.slots += isinstance(message, m.SlotGranted)
        self.unresolved += [message] if isinstance(message, m.Wake) else []
        state = before[1]
        for effect in effects:
            match effect:
                case m.RequestSlot(wake):
                    self.requested = wake
                case m.ReleaseSlot():
                    self.slots -= 1
                case m.StartTurn():
                    assert self.actor.phase <= _machine.OPEN or self.actor.owner.is_turn
                case m.Resolve(wake) if wake:
                    assert wake.result is None, "a wake had two results"
                    wake.result = True
                case m.StateChanged(old, new):
                    assert old == state and new in _machine.TRANSITIONS[old]
                    state = new
                case m.RunOnClose():
                    self.on_close_runs += 1
        self.unresolved = [wake for wake in self.unresolved if wake.result is None]
        assert self.actor.phase >= before[0] and (self.actor.state == state or isinstance(message, m.Recover))
        self.check()
        return effects

    def check_that_no_step_is_left(self):
        """No later message may come. A paused actor's stand-in wakes, which nobody waits for, do not count."""
        before, late = self.key(), self.actor.receive(m.Become(self.actor.settings))
        late = [effect for effect in late if not isinstance(effect, m.Resolve) or effect.wake in self.unresolved]
        assert (late, self.key()) == ([], before)

    def check(self):
        actor, state = self.actor, self.agent
        assert self.slots == (actor.activity >= RUNNING)
        assert len(actor.waiting) == len(state.wakes)
        assert all(wake is actor.wake or wake in actor.waiting for wake in self.unresolved), "a wake was forgotten"
        if (turn := state.turn) and turn.parked and not (turn.stop or actor.owner.is_turn):
            assert not turn.has_ready_calls(), "after a crash here, nothing would resume the turn"
        assert (actor.state == "closed") == (actor.phase >= FINALISING)
        assert actor.phase < FINALISING or not (state.turn or state.wakes or actor.activity or state.open_children)
        assert self.on_close_runs <= 1 and (actor.phase != CLOSED or self.on_close_runs == state.is_agent)

    def children(self):
        return [child for child in self.agent.children.values() if not child.closed]

    def key(self):
        actor, turn = self.actor, self.agent.turn
        leaving = actor.leaving and (type(actor.leaving), bool(actor.leaving.grace_ms), actor.keeps_work)
        progress = turn and (turn.parked, bool(turn.stop), bool(turn.requests), turn.has_ready_calls())
        ending = actor.ended and actor.ended.outcome.status
        counts = min(len(actor.waiting), 1), bool(actor.delegates), actor.unfinalised_children
        return (
            actor.phase,
            actor.activity,
            actor.state,
            actor.paused,
            actor.in_callback,
            leaving,
            progress,
            ending,
            counts,
        )


def open_a_call(rig):
    if rig.actor.activity == RUNNING and not rig.agent.turn.calls:
        records.Replied(REPLY).apply(rig.agent)
    return rig.actor.activity == RUNNING


def spawn(rig, delegated):
    may_spawn = (
        rig.agent.is_agent and open_a_call(rig) if delegated else rig.actor.owner.is_host or not rig.agent.is_agent
    )
    if rig.children() or not may_spawn:
        return None  # one child shows all that more would
    return m.Spawn(records.Spawned("b", "delegated" if delegated else "spawned", call=0 if delegated else None))


def reopen(rig):
    if spawn(rig, delegated=False):
        records.Closed("error").apply(child := rig.agent.add_child("b", "called"))
        return m.Reopen(ChildReopened(child.id))


def park(rig, reports):
    if rig.agent.is_agent and open_a_call(rig):
        turn = rig.agent.turn
        turn.ready, turn.calls[0].ready = (), False
        if not turn.requests:
            records.Asked(0, Request(id="r2" if rig.agent.detached else "r")).apply(rig.agent)
    return m.TurnEnded(Outcome("pending"), reports=reports)


def close_child(rig):
    for child in rig.children():
        records.Closed("closed").apply(child)
        return m.ChildClosed(child, finalised=True)


def recover(rig):
    """It is always a new actor's first message."""
    if rig.actor.activity == IDLE and not rig.actor.in_callback and rig.actor.phase < FINALISING:
        rig.actor, rig.unresolved = Actor(rig.agent, rig.actor.owner, rig.actor.settings), []
        return m.Recover()


# Each gives a message, in any state, unless no runner or other actor could send one there.
MESSAGES = [
    lambda rig: spawn(rig, delegated=False),
    lambda rig: spawn(rig, delegated=True),
    lambda rig: m.Wake("go"),
    reopen,
    lambda rig: m.Post(InboxItem(text="mail"), False),
    lambda rig: m.Interrupt(),
    lambda rig: m.Close(),
    lambda rig: m.Close(5),
    lambda rig: m.Close(5, inherited=True),
    lambda rig: m.Answer(records.Answered(Answer("r", True))),
    lambda rig: None if rig.agent.detached else m.Detach(records.Detached()),
    lambda rig: m.Become(rig.actor.settings),
    recover,
    lambda rig: m.Resume(),
    lambda rig: m.Resume(reopen=True) if rig.actor.owner.is_host else None,
    lambda rig: m.Unload(0, True, "closed"),
    lambda rig: m.Unload(5, False, "closed"),
    lambda rig: m.CallerLeft(),
    lambda rig: m.CallerLeft(keep=True) if rig.actor.owner.is_host else None,
    lambda rig: m.SlotGranted(rig.requested or m.Wake()),
    lambda rig: m.SlotPending(),
    lambda rig: m.SlotRefused(),
    lambda rig: m.AwaitingAnswer(True),
    lambda rig: m.TurnEnded(Outcome("done"), reports=True),
    lambda rig: m.TurnEnded(None, reports=True),
    lambda rig: park(rig, reports=True),
    lambda rig: m.TurnEnded(Outcome("pending"), reports=True) if open_a_call(rig) else None,  # a call may be ready
    lambda rig: m.TurnReported(),
    lambda rig: m.TurnReported(Outcome("error")),
    lambda rig: m.Unblocked(rig.agent.turn.calls[0]) if rig.agent.turn and rig.agent.turn.calls else None,
    close_child,
    lambda rig: m.CallbackStarted() if not (rig.actor.owner.is_call or rig.actor.in_callback) else None,
    lambda rig: m.CallbackDone(),
    lambda rig: m.LimitReached("maxTokens"),
]


def replayed(owner, path):
    rig = Rig(owner)
    for make in path:
        rig.send(make(rig))
    return rig


def close_for_good(rig):
    """From any state, a close ends in CLOSED once the tasks and the children have reported."""
    rig.send(m.Close())
    for _ in range(6):
        if message := close_child(rig):
            rig.send(message)
        rig.send({RUNNING: m.TurnEnded(None), REPORTING: m.TurnReported()}.get(rig.actor.activity, m.CallbackDone()))
    assert (rig.actor.phase, rig.unresolved, rig.slots) == (CLOSED, [], 0)


@pytest.mark.parametrize(
    "owner", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in OWNERS]
)
def test_every_message_in_every_state_keeps_the_invariants_and_leaves_a_way_to_close(owner):
    states, paths, sent = {Rig(owner).key()}, [()], set()
    for path in paths:  # it grows, by the shortest way to each new state
        for make in MESSAGES:
            after = replayed(owner, path)
            if (message := make(after)) is None:
                continue
            sent.add(type(message))
            before = after.key()
            try:
                after.send(message)
            except (HandleStateError, InboxFull, SpawnError, UnknownRequest):
                assert isinstance(message, VERBS) and after.key() == before, "a refusal changed something"
                continue
            after.check_that_no_step_is_left()
            if after.key() not in states:
                states.add(after.key())
                paths.append((*path, make))
        close_for_good(replayed(owner, path))
    if owner == "HOST":
        assert sent == set(get_args(m.Message))
        assert {state[0] for state in states} == set(range(6))
        assert {state[1] for state in states} == {IDLE, QUEUED, RUNNING, ENDING, REPORTING}
    assert {CLOSING, CLOSED} <= {state[0] for state in states}


def test_a_close_of_a_running_turn_is_recorded_at_once_and_finishes_when_the_turn_has_ended():
    rig = Rig("HOST")
    rig.send(wake := m.Wake("go"))
    rig.send(m.SlotGranted(wake))
    assert rig.send(m.Close(5000)) == [records.Closing(), m.CancelTurn(5000)]
    assert rig.send(m.TurnEnded(None)) == [
        records.Ended(m.CLOSED),
        m.StateChanged("running", "idle"),
        m.Resolve(wake, m.CLOSED),
        m.ReleaseSlot(),
        records.Closed("closed"),
        m.StateChanged("idle", "closed"),
        m.RunOnClose(),
        m.Send(rig.agent.parent, m.ChildClosed(rig.agent, finalised=False)),
    ]
    assert rig.send(m.CallbackDone()) == [m.Finalised(), m.Send(rig.agent.parent, m.ChildClosed(rig.agent, True))]


def test_the_actor_names_no_feature():
    source = Path(_machine.__file__).read_text(encoding="utf-8").lower()
    assert re.findall(r"map|background|defer|conversation|compact|workflow", source) == []


def test_the_actor_loads_no_trio():
    code = "import sys, toolnexus._actor._machine; sys.exit('trio' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_no_class_of_the_core_has_more_than_25_fields():
    for path in (path for name in CORE for path in Path(_machine.__file__).parents[1].glob(f"{name}/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):
                declared = {line.target.id for line in node.body if isinstance(line, ast.AnnAssign)}
                assigned = set(re.findall(r"self\.(\w+)(?=(?:, [\w.]+)*(?::.*)? = )", ast.unparse(node)))
                assert len(declared | assigned) <= 25, node.name
