"""The lifecycle of one handle, as a state machine with no trio and no I/O."""

# Theory of operation
# ===================
#
# Everything that happens to a handle is a message (_messages.py): the host's verbs, and the reports of tasks and of
# other actors. `Actor.receive` takes one and returns effects: records to write down, messages for other actors, and
# work for the runner, such as "start a turn". It never waits, so no verb can find an actor halfway through another.
#
# A message is handled in two steps. Its handler only notes a fact: a wake is waiting, the turn is to stop, a child has
# closed. Then `_advance` looks at all the facts and takes whatever step they now allow. So the order in which facts
# arrive does not matter, and a restored actor, which has its facts from the journal, goes on by the same code.
#
# An actor tracks three things.
#
# Its PHASE says how far its life has come. It only goes forward, may skip steps, and is set by `_enter` alone:
#
#     STARTING -> OPEN -> UNLOADING -> CLOSING -> FINALISING -> CLOSED
#
#     STARTING    `on_spawn` runs. Verbs work already, and a turn waits before its first model call.
#     UNLOADING   The runtime is being left. An actor with work to keep stays here. If the runtime is opened again,
#                 a new actor takes over its recorded state, as after a restart.
#     CLOSING     It refuses new work, and waits for its turn and its children to end.
#     FINALISING  The host sees it as closed. `on_close` runs, after those of its children.
#
# The `Close` verb, a caller whose wake has ended, a parent whose turn has stopped and the end of the runtime
# all do the same thing: they enter CLOSING. `_advance_phase` does the rest, for all of them.
#
# Its ACTIVITY says what the runner is doing about its turn. It goes round once for each turn, and for each resumption:
#
#     IDLE -> QUEUED -> RUNNING -> ENDING -> REPORTING -> IDLE
#
#     QUEUED      It has asked for one of its parent's `max_concurrent` slots.
#     RUNNING     A task is in its body. Only a cancel gets it out.
#     ENDING      The body has returned. A turn ends only after the children that it delegated to have closed.
#     REPORTING   The end is recorded. The task sends the metric and waits for the write; the result comes after that.
#
# What a turn runs is its BODY, such as the model loop. The actor knows only that a body ends, parks or is cancelled.
# A body works by STEPS, such as a tool call or a child agent. Of a step, the actor knows what it waits for, and whether
# it is awaited or detached.
#
# A turn can exist with no activity: it is parked on a request, or it was cut and is kept. To stop a turn is the same
# in every case. `_stop` records the reason, and the turn ends as soon as no task is in it.
#
# Its STATE is what the host sees. It changes at once where a verb promises that: an interrupted handle is "idle" on
# the host's next line, while its activity is still RUNNING. Every change goes through `TRANSITIONS`.

from collections.abc import Callable, Sequence
from typing import Any, Final

from .._budgets._ledger import check_room_for_child
from .._definitions._settings import Settings
from .._journal import _records as records
from .._journal._state import GROUPS, MAIL, AgentState, Asking, Outcome, State, Turn, are_parked
from .._journal._state_parts import Mutable
from .._values._errors import HandleStateError, InboxFull, SpawnError, UnknownRequest
from .._values._results import Answer
from . import _messages as m
from ._messages import KEPT
from ._outcomes import close_reason, dismissal, salvaged_results, stopped_outcome
from ._owner import Owner

# Plain numbers, since the members of an enum are slow to reach in Python 3.11.
STARTING, OPEN, UNLOADING, CLOSING, FINALISING, CLOSED = range(6)
IDLE, QUEUED, RUNNING, ENDING, REPORTING = range(5)

TRANSITIONS: Final[dict[State, set[State]]] = {
    "idle": {"queued", "running", "closed"},
    "queued": {"running", "idle", "closed"},  # behind `max_concurrent`, or behind its last turn, which unwinds
    "running": {"idle", "suspended", "closed"},
    "suspended": {"running", "idle", "closed"},  # for an answer: parked, or with a task in a `wait_for`
    "closed": set(),
}


class Actor(Mutable):
    """The state machine of one handle. Other code may read its fields, but only `receive` changes them."""

    agent: AgentState
    owner: Owner
    settings: Settings
    phase: int = STARTING
    activity: int = IDLE
    state: State = "idle"
    wake: m.Wake | None = None  # the present turn's, unless that has parked and given its result
    waiting: Sequence[m.Wake] = ()  # one for each prompt in `agent.wakes`
    ended: m.TurnEnded | None = None  # while ENDING and REPORTING
    paused: bool = False  # it holds its work until somebody asks for it again
    in_callback: bool = False  # a task runs its `on_spawn` or `on_close`
    retries: int = 0
    leaving: m.Close | m.Unload | None = None  # the most urgent one so far
    delegates: dict[AgentState, None] | None = None  # the open children of its turn, in order
    unfinalised_children: int = 0
    _effects: Any = None  # the list that `receive` is filling

    def __post_init__(self) -> None:
        agent = self.agent
        if agent.closed:
            self.phase, self.state = CLOSED, "closed"
        elif agent.open_children:
            for child in agent.children.values():
                if not child.closed:
                    self._count_child(child)

    def receive(self, message: m.Message) -> list[m.Effect]:
        effects: list[m.Effect] = []
        self._effects = effects
        _HANDLERS[type(message)](self, message)
        self._advance()
        self._effects = None
        return effects

    # What others ask about it.

    @property
    def next_wake(self) -> m.Wake | None:
        """The wake that runs next. An existing turn comes first, and a parked turn blocks the other wakes."""
        if turn := self.agent.turn:
            return None if turn.parked or turn.stop else self.wake
        return self.waiting[0] if self.waiting else None

    @property
    def needs_caller(self) -> bool:
        """Whether the caller, in whose task this handle runs, still has to wait or to run a turn."""
        if self.activity != IDLE:
            return True
        if self.owner.is_call and (self.agent.is_active or not self.agent.open_children):
            return self.phase != CLOSED and not self.paused
        return bool(self.agent.turn and self.agent.turn.stop)

    @property
    def keeps_work(self) -> bool:
        """Whether the runtime is being left with its work kept for later."""
        leaving, turn = self.leaving, self.agent.turn
        if self.phase != UNLOADING or not isinstance(leaving, m.Unload):
            return False
        return leaving.keep or bool(turn and turn.is_suspended)

    def offers(self, asking: Asking) -> bool:
        """Whether the host may answer this request. A stopped turn can still open one before it unwinds."""
        turn = self.agent.turn
        is_alive = asking.call.held_by == "handle" or (turn and not turn.stop)
        return bool(is_alive and not asking.call.inline and self.phase < CLOSING)

    def check_answer(self, request_id: str) -> Asking:
        asking = self.agent.run.requests.get(request_id)
        if asking is None or asking.agent is not self.agent or not self.offers(asking):
            raise unknown_request(request_id)
        if self.phase == UNLOADING:
            raise HandleStateError("the runtime is being left: answer with resume() once it has been")
        return asking

    def check_is_open(self) -> None:
        if self.phase > OPEN:
            raise HandleStateError(f"{self.agent.id} is closed")

    # The verbs.

    def _on_spawn(self, message: m.Spawn) -> None:
        agent, delegated = self.agent, message.record.kind == "delegated"
        if self.phase > OPEN:
            raise SpawnError(f"{agent.id} is closed, and takes no new children")
        if delegated and (self.activity != RUNNING or not agent.turn or agent.turn.stop):
            raise SpawnError(f"the turn of {agent.id} has been stopped")
        check_room_for_child(agent, message.record.kind not in GROUPS, message.record.is_proxy)
        self._record(message.record)
        self._count_child(next(reversed(agent.children.values())))

    def _on_reopen(self, message: m.Reopen) -> None:
        self.check_is_open()
        self._record(message.record)
        self._count_child(self.agent.children[message.record.id])

    def _on_wake(self, wake: m.Wake) -> None:
        agent = self.agent
        self.check_is_open()
        if self.owner.is_call and (agent.turn or agent.wakes or agent.outcome):
            raise HandleStateError(f"{agent.id} belongs to a call, and cannot be woken")
        if self.state == "suspended":
            raise HandleStateError(f"{agent.id} is suspended: answer its requests, or interrupt it")
        busy = self.activity != IDLE or agent.turn
        if busy and len(self.waiting) >= self.settings.options.inbox_cap:
            raise InboxFull(f"{agent.id} has {len(self.waiting)} wakes waiting: wait for one, or raise inbox_cap")
        self._add_wake(wake)
        self.paused, self.retries = False, wake.retries
        if self.state == "idle" and (self.activity != IDLE or (agent.turn and agent.turn.stop)):
            self._show("queued")

    def _on_post(self, message: m.Post) -> None:
        self.check_is_open()
        inbox, item = self.agent.inbox, message.item
        merges = item.channel == "timer" and any(old == item for old, _ in inbox)
        if len(inbox) >= self.settings.options.inbox_cap and not merges:
            raise InboxFull(f"{self.agent.id} has {len(inbox)} unread items: wake it, or raise inbox_cap")
        self._record(records.Posted(item, message.steer or not self.owner.is_host))  # no next wake may come
        for asking in list(self.agent.turn.requests) if self.agent.turn else ():
            if asking.request.kind == MAIL and self.agent in asking.agent.inbox_holders():
                answer = m.Answer(records.Answered(Answer(asking.request.id, True)))
                if asking.agent is self.agent:
                    self._on_answer(answer)
                else:
                    self._effects.append(m.Send(asking.agent, answer))
                return

    def _on_interrupt(self, message: m.Interrupt) -> None:
        agent = self.agent
        if not (agent.turn or agent.wakes):
            return
        if self.keeps_work and self.activity == IDLE:
            raise HandleStateError(f"the runtime is being left, and keeps the work of {agent.id} as it is")
        self._drop_wakes(m.INTERRUPTED)
        self._stop(message.outcome)
        self._show("idle")

    def _on_close(self, message: m.Close) -> None:
        if self.phase > CLOSING or (isinstance(self.leaving, m.Close) and not self.leaving.grace_ms):
            return
        if self.phase < CLOSING and not message.inherited:
            self._record(records.Closing())
        self._enter(CLOSING)
        self.leaving = message
        self._drop_wakes(message.outcome)
        # The grace is for running turns. A delegated turn shares that of its parent, which may yet enter it again.
        if not (message.grace_ms and (self.activity == RUNNING or (self.owner.is_turn and message.inherited))):
            self._stop(message.outcome)
        self._wind_down(m.Close(message.grace_ms, inherited=True))

    def _on_unload(self, message: m.Unload) -> None:
        if self.leaving and not self.leaving.grace_ms:
            return
        if self.phase >= CLOSING:
            return self._on_close(m.Close(message.grace_ms, inherited=True))
        self._enter(UNLOADING)
        self.leaving = message
        if not self.keeps_work:
            self._drop_wakes(m.CLOSED)
            if not message.grace_ms:
                self._stop(m.CLOSED)
        self._wind_down(message)

    def _on_answer(self, message: m.Answer) -> None:
        call = self.check_answer(message.record.answer.id).call
        self._record(message.record)
        self._on_unblocked(m.Unblocked(call))

    def _on_detach(self, message: m.Detach) -> None:
        turn = self.agent.turn
        if not (turn and turn.requests) or self.activity != IDLE or not self.owner.is_host:
            raise HandleStateError(f"{self.agent.id} has no waiting turn that could give way")
        self._record(message.record)
        self.delegates = {child: None for child in self.delegates or () if _is_of_turn(child)}
        self._stop(m.DETACHED)

    def _on_become(self, message: m.Become) -> None:
        self.settings = message.settings

    def _on_recover(self, message: m.Recover) -> None:
        agent, turn = self.agent, self.agent.turn
        self.paused, self.state = True, "suspended" if agent.parked else "idle"
        self.waiting = message.waiting or [m.Wake() for _ in agent.wakes]
        for child in self.delegates or ():
            if child.call and (child.call.result or (turn and turn.stop)) and not child.closed:  # its call has ended
                self._effects.append(m.Send(child, dismissal(turn.stop if turn else None)))
        if turn:
            self.wake = None if turn.parked else m.Wake()
            turn.was_cut = not turn.parked
            turn.undo.keeps_prompt |= turn.was_cut
            self._find_ready_calls(turn)
        if agent.closing:
            self._on_close(m.Close(inherited=True))

    def _on_resume(self, message: m.Resume) -> None:
        if message.reopen:
            self.check_is_open()
            if self.activity != IDLE or self.agent.is_active or not self.agent.latest.unfinished:
                raise HandleStateError(f"{self.agent.id} has no turn to reopen")
            self._record(records.Reopened())
            self.wake = m.Wake()
        turn = self.agent.turn
        self.retries, self.settings = message.retries, message.settings or self.settings
        if turn and self.owner.is_turn and turn.has_ready_calls():
            self._unpark(turn)
        self.paused = not self.owner.is_host and self.agent.parked and self.activity == IDLE

    def _on_caller_left(self, message: m.CallerLeft) -> None:
        if not self.paused and not (self.agent.parked and self.activity == IDLE):
            reason = self._reason_for_cancel(message.keep)
            if reason is not KEPT:
                self._drop_wakes(reason)
                self._stop(reason)
            elif self.activity == RUNNING:
                self._effects.append(m.CancelTurn())
            elif self.activity <= QUEUED:
                self._pause()

    # The reports.

    def _on_slot_granted(self, message: m.SlotGranted) -> None:
        if self.activity != QUEUED or message.wake is not self.next_wake:  # it was stopped while it queued
            self._effects.append(m.ReleaseSlot())
            return
        self.activity = RUNNING
        if not self.agent.turn:
            self.wake, self.waiting = message.wake, self.waiting[1:]
            self._begin(message.wake)
        elif self.agent.turn.was_cut and not self.owner.is_turn:
            self._record(records.CarriedOn())
        self._show("running")
        self._effects.append(m.StartTurn(message.wake))

    def _begin(self, wake: m.Wake) -> None:
        agent, setup = self.agent, self.settings.setup
        if setup and setup.definition.body:
            return self._record(records.Began(planned=True))
        if wake.body or not (agent.detached or agent.inbox):
            return self._record(records.Began(body=wake.body))
        steps, was_steered = agent.steps_to_take_up(), any(steers for _, steers in agent.inbox)
        self._record(records.Began([call.number for call in steps], mail_first=was_steered and self.owner.is_host))
        for child in (child for call in steps for child in call.children if not child.closed):
            self._note_delegate(child)

    def _on_slot_pending(self, message: m.SlotPending) -> None:
        if self.activity == QUEUED:
            self._show("queued")

    def _on_slot_refused(self, message: m.SlotRefused) -> None:
        if self.activity == QUEUED:
            self._pause()

    def _on_awaiting_answer(self, message: m.AwaitingAnswer) -> None:
        if self.activity == RUNNING and self.agent.turn and not self.agent.turn.stop:
            self._show("suspended" if message.waiting else "running")

    def _on_turn_ended(self, message: m.TurnEnded) -> None:
        turn, outcome, partial = self.agent.turn, message.outcome, ""
        if self.activity != RUNNING or turn is None:
            return
        parks = outcome is not None and outcome.status == "pending"
        if parks and (self.phase == CLOSING or not (turn.requests or turn.has_ready_calls())):
            outcome = None  # nobody could ever answer it
        if outcome is None or turn.stop:
            outcome, parks = turn.stop or self._reason_for_cancel(message.keep), False
            if outcome is not KEPT:
                partial = message.partial
                outcome = stopped_outcome(turn, outcome, self.settings.setup, partial)
        self.ended = m.TurnEnded(outcome, partial, message.reports)
        if parks:
            self._record(records.Parked())
            if turn.has_ready_calls():  # answered as it parked. In the same write, or a crash would leave it parked
                self._unpark(turn)
        elif outcome is KEPT and not self.owner.is_turn:
            self._record(records.SetAside())
            turn.was_cut = turn.undo.keeps_prompt = True
        if parks or outcome is KEPT:
            self._report()
        else:
            self.activity = ENDING
            if self.delegates and not turn.stop:
                self._dismiss_delegates(outcome)

    def _on_turn_reported(self, message: m.TurnReported) -> None:
        if self.activity == REPORTING:
            self._hand_over(message.failure)

    def _on_unblocked(self, message: m.Unblocked) -> None:
        agent, turn = self.agent, self.agent.turn
        if turn is None or turn.stop or message.call.result or message.call.held_by == "handle":
            return
        turn.mark_ready(message.call)
        for call in turn.calls if message.call.held_by == "turn" else ():
            if not (call.result or call.request or call.children):  # it may be waiting for that detached step
                turn.mark_ready(call)
        if agent.call and agent.parent:  # only the top of a chain can go on by itself
            self._effects.append(m.Send(agent.parent, m.Unblocked(agent.call)))
        else:
            self._unpark(turn)
            self.paused = False

    def _on_child_closed(self, message: m.ChildClosed) -> None:
        if self.delegates:
            self.delegates.pop(message.child, None)
        self.unfinalised_children -= message.finalised

    def _on_callback_started(self, message: m.CallbackStarted) -> None:
        if self.phase > OPEN:
            raise SpawnError(f"{self.agent.id} is closing")
        self.in_callback = True

    def _on_callback_done(self, message: m.CallbackDone) -> None:
        if self.in_callback and self.phase == FINALISING:
            self._finalise()
        self.in_callback = False

    def _on_limit_reached(self, message: m.LimitReached) -> None:
        turn, limit = self.agent.turn, message.limit
        if turn is None or self.activity != RUNNING:  # a queued wake meets the limit before its first model call
            return
        # A plan spends only through its steps, which meet the limit themselves.
        has_answer = (turn.answer.final or self.agent.plan) and limit != "maxWallMs"
        was_admitted = limit == "maxToolCalls" and (turn.calls or self.is_due_a_reply(turn))
        if message.own or not (has_answer or was_admitted):
            self._stop(Outcome("incomplete", message.text, limit))

    def is_due_a_reply(self, turn: Turn) -> bool:
        """Whether a delegated child still gets its first reply, although `max_tool_calls` refused a later call."""
        return self.owner.is_turn and not turn.replies and not self.agent.spend.out_of_calls

    # The steps that the facts allow.

    def _advance(self) -> None:
        agent = self.agent
        if self.phase == STARTING and not self.in_callback:
            self._enter(OPEN)
        if self.activity == RUNNING:  # the next step is the turn's
            return
        if self.phase == OPEN and self.owner.is_host and not (agent.turn or self.waiting):  # it waits for a verb
            return
        is_leaving = self.phase > OPEN and self.activity <= QUEUED
        if is_leaving and not (self.owner.is_turn or self.keeps_work):  # no turn starts any more
            self._drop_wakes(m.CLOSED)
            self._stop(m.CLOSED)
        turn = agent.turn
        if turn and not self.delegates and (self.activity == ENDING or (turn.stop and self.activity == IDLE)):
            self._end_turn(turn)
        if agent.turn or self.waiting:
            if is_leaving and self.keeps_work:
                self._pause()
            elif self.activity == IDLE:
                self._request_slot()
        elif not (self.delegates or (self.phase == OPEN and self.owner.is_host)):
            self._advance_phase()

    def _advance_phase(self) -> None:
        """Take a handle with no turn and no wake as far towards CLOSED as it can go."""
        agent, owner = self.agent, self.owner
        is_finished = owner.is_call or (self.phase == UNLOADING and not self.keeps_work)
        if self.phase < CLOSING and is_finished and not agent.open_children:
            self._enter(CLOSING)
        if self.in_callback:
            return
        closes_now = False
        # The steps of a called agent have closed with its turn. Any other handle waits for its children's `on_close`.
        is_called = agent.is_agent and not owner.is_host
        if self.phase == CLOSING and (is_called or not self.unfinalised_children):
            if not agent.closed:  # while REPORTING already, so that one write holds the result and the close
                unload = self.leaving.reason if isinstance(self.leaving, m.Unload) else "closed"
                self._record(records.Closed(close_reason(agent.outcome) if is_called else unload))
            if closes_now := self.activity == IDLE:
                self._enter(FINALISING)
                self._show("closed")
                self._unblock_caller()
        if self.phase == FINALISING and not self.unfinalised_children:
            if not (self.settings.setup and self.settings.setup.definition.on_close):
                return self._finalise()
            self.in_callback = True
            self._effects.append(m.RunOnClose())
        if closes_now and agent.parent:
            self._effects.append(m.Send(agent.parent, m.ChildClosed(agent, finalised=False)))

    def _finalise(self) -> None:
        self._enter(CLOSED)
        self._effects.append(m.Finalised())
        if self.agent.parent:
            self._effects.append(m.Send(self.agent.parent, m.ChildClosed(self.agent, finalised=True)))

    def _request_slot(self) -> None:
        may_run = self.phase <= OPEN or (self.owner.is_turn and not self.keeps_work)
        if may_run and not self.paused and (wake := self.next_wake):
            self.activity = QUEUED
            self._effects.append(m.RequestSlot(wake))

    def _stop(self, reason: Outcome) -> None:
        """Tell the turn to end, if there is one. If it is stopped twice, the first reason counts."""
        turn = self.agent.turn
        if turn is None or turn.stop:
            return
        self._record(records.Stopped(reason))
        if self.activity == RUNNING:
            self._effects.append(m.CancelTurn())
        elif self.activity == QUEUED:
            self.activity = IDLE
        self._dismiss_delegates(reason)

    def _end_turn(self, turn: Turn) -> None:
        ended, setup = self.ended, self.settings.setup
        outcome = ended.outcome if ended else turn.stop and stopped_outcome(turn, turn.stop, setup)
        assert outcome is not None
        if cut := turn.calls and [call for call in turn.calls if call.result is None]:
            for record in list(salvaged_results(turn, setup)):
                self._record(record)
        self._record(records.Ended(outcome, ended.partial if ended else "", turn.undo.keeps_prompt))
        if cut:
            self._effects.append(m.CallsCut(cut))
        if outcome.status == "error" and self.retries and outcome.error != "StoreError" and self.phase <= OPEN:
            self.retries -= 1
            self._add_wake(m.Wake())
        if ended:
            return self._report()
        if not (self.state == "queued" and self.waiting):
            self._show("idle")
        self._resolve(outcome)
        self._unblock_caller()

    def _unblock_caller(self) -> None:
        """Tell the parent that a delegated child has ended while no task was waiting for the child."""
        if self.paused and self.agent.call and self.agent.parent:
            self._effects.append(m.Send(self.agent.parent, m.Unblocked(self.agent.call)))

    def _report(self) -> None:
        self.activity = REPORTING
        if not (self.ended and self.ended.reports):
            self._hand_over(None)

    def _hand_over(self, failure: Outcome | None) -> None:
        """Deliver the result once the turn's task is done.

        A verb may have answered or stopped a parked turn meanwhile.
        """
        assert self.ended and self.ended.outcome
        outcome, turn = self.ended.outcome, self.agent.turn
        self.ended, self.activity = None, IDLE
        if turn and turn.has_ready_calls():
            self._unpark(turn)
        parked = bool(turn and turn.is_suspended)
        if self.state != "queued":
            self._show("suspended" if parked else "idle")
        if failure or parked or turn is None:
            self._resolve(failure or outcome)
        if parked:
            self.paused = not self.owner.is_host
        elif turn and not turn.stop:
            self.wake = self.wake or m.Wake()
            if outcome is KEPT:
                self._find_ready_calls(turn)
                self._pause()
        if turn or self.waiting:
            self._request_slot()  # before it gives its own up, so that its next wake keeps its place in the line
        self._effects.append(m.ReleaseSlot())

    def _reason_for_cancel(self, keep: bool) -> Outcome:
        """Why a turn was cancelled that nobody stopped: its grace ran out, or its caller was cancelled."""
        if isinstance(self.leaving, m.Unload) and self.leaving.keep and self.phase == UNLOADING:
            return KEPT
        return m.CLOSED if self.phase > OPEN else KEPT if keep or self.owner.keeps_work else m.CANCELLED

    def _pause(self) -> None:
        """Keep the work for later, without recording anything. Current waiters are told that the work is kept."""
        self.paused, self.activity = True, IDLE
        if self.state == "queued":
            self._show("idle")
        self._effects += [m.Resolve(wake, KEPT) for wake in (self.wake, *self.waiting) if wake]
        self.wake = self.wake and m.Wake()
        self.waiting = [m.Wake(context=wake.context) for wake in self.waiting]

    def _unpark(self, turn: Turn) -> None:
        if turn.is_suspended:
            self._record(records.Resumed())
            self.wake = self.wake or m.Wake()
            if self.state == "suspended":
                self._show("idle")

    def _find_ready_calls(self, turn: Turn) -> None:
        """Work out which calls of a kept turn are worth entering. Its children have done the same already."""
        can_ask = not turn.parked or bool(self.settings.setup and self.settings.setup.wait_for)
        turn.ready = turn.ready_side_steps = ()
        for task in (turn.side_steps or {}).values():
            task.ready = False
            if task.held_by == "turn" and task.children[0].is_active and not are_parked(task.children):
                turn.mark_ready(task)
        for call in turn.calls:
            call.ready = False
            if call.request or call.children:
                can_go_on = can_ask if call.request else not are_parked(call.children)
            else:  # one that has started and then parked waits for detached steps
                can_go_on = not (turn.parked and call.started) or bool(turn.ready_side_steps)
            if can_go_on and call.result is None:
                turn.mark_ready(call)

    # Small parts.

    def _enter(self, phase: int) -> None:
        assert phase >= self.phase, f"{self.agent.id} cannot go back from phase {self.phase} to {phase}"
        self.phase = phase

    def _show(self, state: State) -> None:
        if state != self.state:
            assert state in TRANSITIONS[self.state], f"{self.agent.id} cannot go from {self.state} to {state}"
            self._effects.append(m.StateChanged(self.state, state))
            self.state = state

    def _record(self, record: records.Record) -> None:
        record.apply(self.agent)
        self._effects.append(record)

    def _resolve(self, outcome: Outcome) -> None:
        self._effects.append(m.Resolve(self.wake, outcome))
        self.wake = None

    def _add_wake(self, wake: m.Wake) -> None:
        self._record(records.Woken(wake.prompt, wake.origin))
        self.waiting = (*self.waiting, wake)

    def _drop_wakes(self, outcome: Outcome) -> None:
        if not self.waiting:
            return
        self._record(records.Dropped(outcome))
        if self.activity == QUEUED and not self.agent.turn:
            self.activity = IDLE
        if self.state == "queued" and self.activity != QUEUED:
            self._show("idle")
        self._effects += [m.Resolve(wake, outcome) for wake in self.waiting]
        self.waiting = ()

    def _count_child(self, child: AgentState) -> None:
        self.unfinalised_children += 1
        if _is_of_turn(child):
            self._note_delegate(child)

    def _note_delegate(self, child: AgentState) -> None:
        self.delegates = self.delegates or {}
        self.delegates[child] = None

    def _dismiss_delegates(self, outcome: Outcome) -> None:
        self._effects += [m.Send(child, dismissal(outcome)) for child in self.delegates or ()]

    def _wind_down(self, message: m.Close | m.Unload) -> None:
        """Set the deadline of the handle's tasks, and forward the message to its children."""
        if self.activity == RUNNING:
            self._effects.append(m.CancelTurn(message.grace_ms))
        if self.in_callback and self.phase < FINALISING:
            self._effects.append(m.CancelCallback(message.grace_ms))
        self._send_to_children(message)

    def _send_to_children(self, message: m.Message) -> None:
        if self.unfinalised_children:
            self._effects += [m.Send(child, message) for child in self.agent.children.values() if not child.closed]


def unknown_request(request_id: str) -> UnknownRequest:
    return UnknownRequest(f"request {request_id!r} is not open: it is unknown, withdrawn or answered")


def _is_of_turn(child: AgentState) -> bool:
    return child.call is not None and child.call.held_by != "handle"


_HANDLERS: Final[dict[type, Callable[[Actor, Any], None]]] = {
    m.Spawn: Actor._on_spawn,
    m.Reopen: Actor._on_reopen,
    m.Wake: Actor._on_wake,
    m.Post: Actor._on_post,
    m.Interrupt: Actor._on_interrupt,
    m.Close: Actor._on_close,
    m.Unload: Actor._on_unload,
    m.Answer: Actor._on_answer,
    m.Detach: Actor._on_detach,
    m.Become: Actor._on_become,
    m.Recover: Actor._on_recover,
    m.Resume: Actor._on_resume,
    m.CallerLeft: Actor._on_caller_left,
    m.SlotGranted: Actor._on_slot_granted,
    m.SlotPending: Actor._on_slot_pending,
    m.SlotRefused: Actor._on_slot_refused,
    m.AwaitingAnswer: Actor._on_awaiting_answer,
    m.TurnEnded: Actor._on_turn_ended,
    m.TurnReported: Actor._on_turn_reported,
    m.Unblocked: Actor._on_unblocked,
    m.ChildClosed: Actor._on_child_closed,
    m.CallbackStarted: Actor._on_callback_started,
    m.CallbackDone: Actor._on_callback_done,
    m.LimitReached: Actor._on_limit_reached,
}
