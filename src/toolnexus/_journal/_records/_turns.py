"""The records of a turn's life, from its wake to its end."""

import itertools
from operator import attrgetter

import msgspec

from ..._values._inbox import render
from ..._values._results import ToolResult
from .._changes import (
    count_working,
    filed,
    finish,
    joined,
    keep_prompt,
    keep_receipts,
    say_results,
    say_unread,
    settle_wakes,
    turn_of,
)
from .._state import AgentState, Outcome, Plan, PlannedCall, Turn
from .._state_parts import NO_ORIGIN, Content, Origin, Progress
from ._calls import UNKNOWN
from ._record import Record
from ._spending import Submitted

STILL_WAITS = ToolResult(
    "not finished: it still waits for approval. Do not call it again; its result will come as mail"
)


class Woken(Record, tag="wake"):
    of_turn = True
    prompt: Content | None = None
    origin: Origin | None = None

    def apply(self, agent: AgentState) -> None:
        agent.wakes, agent.latest.origins = (*agent.wakes, self.prompt), (self.origin,) if self.origin else ()
        if agent.call and agent.call.held_by == "turn" and agent.parent:
            turn_of(agent.parent).active_side_steps += 1
        if agent.latest.answered and self.prompt is not None:
            agent.latest.answered = ()
        if agent.transcript.first_prompt is None:
            agent.transcript.first_prompt = self.prompt


class Dropped(Record, tag="dropped"):
    """The wakes that still wait end without a turn."""

    of_turn = True
    outcome: Outcome

    def apply(self, agent: AgentState) -> None:
        count, agent.wakes = len(agent.wakes), ()
        settle_wakes(agent, self.outcome, count)


class Began(Record, tag="turn"):
    """The oldest wake gets its turn, and takes the inbox, and the `detached` steps with these numbers.

    A turn that runs another `body` than the agent's own takes nothing. One that is `planned` takes only its prompt,
    and asks for its mail by steps. With `mail_first`, the model reads the inbox before the prompt.
    """

    of_turn = True
    detached: list[int] = []
    body: str | None = None
    mail_first: bool = False
    planned: bool = False

    def apply(self, agent: AgentState) -> None:
        prompt, letters = agent.wakes[0], () if self.body or self.planned else agent.inbox
        agent.plan = agent.plan if self.planned and prompt is None and agent.latest.unfinished else None
        agent.wakes, agent.latest.calls_made, agent.latest.unfinished = agent.wakes[1:], (), None
        agent.turn = Turn(agent.transcript.undo(letters), self.body)
        count_working(agent, +1)
        if self.planned:
            return _take_up_plan(agent, agent.turn, prompt)
        if self.body:
            return
        agent.inbox, agent.turn.undo.keeps_prompt = (), bool(self.detached or (prompt is None and agent.latest.origins))
        if letters:
            mail = render(item for item, _ in letters)
            prompt = joined(mail, prompt) if prompt and self.mail_first else joined(prompt or "", mail)
        if prompt is not None:
            agent.transcript.latest_prompt = prompt
        if self.detached:
            self._take_up_steps(agent, agent.turn)
        elif prompt is None:
            _ask_to_go_on(agent)
        if prompt is not None:
            agent.transcript.say({"role": "user", "content": prompt})

    def _take_up_steps(self, agent: AgentState, turn: Turn) -> None:
        calls = [call for call in agent.detached if call.number in self.detached]
        agent.detached = [call for call in agent.detached if call not in calls]
        origins = [call.origin for call in calls if call.origin != NO_ORIGIN]
        if agent.origin.message_id is None:  # the turn belongs to the messages that made these calls
            agent.latest.origins = sorted(
                [*origins, *agent.latest.origins], key=lambda origin: origin.message_id is None
            )
        else:  # they bring their deps and allowances, and keep the results that they have
            agent.latest.origins = [
                *agent.latest.origins,
                *(msgspec.structs.replace(each, message_id=None) for each in origins),
            ]
        for index, call in enumerate(calls):
            call.index, call.held_by, call.ready = index, "reply", True
        turn.calls, turn.ready, turn.unfinished, turn.late = calls, list(calls), len(calls), True
        agent.latest.calls_made = list(calls)
        below = (
            ask
            for ask in agent.run.requests.values()
            if any(link.call in calls for link in ask.agent.delegation_chain())
        )
        turn.requests = sorted(below, key=attrgetter("place"))


def _take_up_plan(agent: AgentState, turn: Turn, prompt: Content | None) -> None:
    """Go on with the plan that has failed, or begin one. With no prompt, that is for the oldest item of the inbox."""
    if agent.plan is None:
        if prompt is None and agent.inbox:
            (item, _), *agent.inbox = agent.inbox
            prompt = item.text
        agent.plan, agent.transcript.latest_prompt = Plan(), prompt or ""
        agent.transcript.say({"role": "user", "content": agent.transcript.latest_prompt})
    turn.calls, turn.undo.keeps_prompt = agent.plan.steps, True


def _ask_to_go_on(agent: AgentState) -> None:
    """Providers refuse a transcript that leaves nothing to answer."""
    if not (agent.transcript.messages and agent.transcript.messages[-1]["role"] in ("user", "tool")):
        agent.transcript.say({"role": "user", "content": "Continue."})


class Reopened(Record, tag="reopened"):
    """The latest turn, which had ended without an answer, goes on."""

    def apply(self, agent: AgentState) -> None:
        progress, agent.latest.unfinished = agent.latest.unfinished, None
        if progress is None or agent.turn:
            raise LookupError(f"{agent.id} has no turn to reopen")
        if agent.plan is None:
            _ask_to_go_on(agent)
        agent.turn = turn = Turn(agent.transcript.undo(()))
        turn.replies, turn.answer.text, turn.undo.keeps_prompt = progress.replies, progress.text, True
        turn.spare_answers = progress.spare_answers
        turn.calls = agent.plan.steps if agent.plan else ()
        count_working(agent, +1)


class Abandoned(Record, tag="abandoned"):
    """The latest turn, which had ended without an answer, was interrupted afterwards. So it cannot be reopened."""

    def apply(self, agent: AgentState) -> None:
        assert agent.outcome is not None
        agent.latest.unfinished, agent.outcome = None, Outcome(agent.outcome.status, agent.outcome.text)
        keep_receipts(agent)


class Detached(Record, tag="deferred"):
    """The turn is to end, and detaches the steps that it waits for. They and their requests stay open.

    `in_order` are the indexes of the calls that must run in that order.
    """

    in_order: list[int] = []

    def apply(self, agent: AgentState) -> None:
        turn = turn_of(agent)
        for earlier, later in itertools.pairwise(self.in_order):
            turn.calls[later].follows = turn.calls[earlier].number
        unfinished = (call for call in turn.calls if call.result is None)
        waiting = [call for call in unfinished if call.request or call.children or call.follows]
        waiting += [task for task in (turn.side_steps or {}).values() if task.children[0].is_active]
        if not turn.parked:  # it was cut, and only what waits for an answer outlives it
            held_up = {call for asking in turn.requests for call in asking.held_up()}
            waiting = [call for call in waiting if call in held_up or (call.follows and not call.started)]
            for call in [call for call in turn.calls if call.result is None and call not in waiting]:
                finish(agent, turn, call, UNKNOWN if call.started else ToolResult("not run: the turn was cut", True))
        taken_up = turn.calls if turn.late else ()
        say_results(agent, turn, turn.calls, otherwise=STILL_WAITS)
        for call in waiting:
            call.held_by = "handle"
            if call not in taken_up:  # else it stays the message's that made it
                call.origin = agent.origin
        if not turn.parked:
            agent.outcome = Outcome("pending", turn.answer.text)
            keep_receipts(agent)
        agent.detached, agent.latest.origins = [*agent.detached, *waiting], ()
        turn.calls = turn.ready = turn.ready_side_steps = turn.requests = ()
        turn.active_side_steps = 0


class SetAside(Record, tag="aside"):
    """The turn was paused on purpose, by leaving the runtime, and can be continued later."""

    of_turn = True

    def apply(self, agent: AgentState) -> None:
        turn_of(agent).set_aside = True


class CarriedOn(Record, tag="carried"):
    """An unfinished turn runs again. Unless `SetAside` came before, its process had died."""

    def apply(self, agent: AgentState) -> None:
        turn = turn_of(agent)
        open_steps = {step.kind for step in agent.plan.steps if step.result is None} if agent.plan else set()
        turn.crashes += not (turn.set_aside or turn.submitted or open_steps == {"sleep"})  # waiting kills no process
        turn.set_aside = turn.was_cut = False
        agent.run.has_crashed |= turn.crashes > 0


class Parked(Record, tag="parked"):
    def apply(self, agent: AgentState) -> None:
        turn = turn_of(agent)
        turn.parked = True
        if not turn.replies:  # the host is given a result, so an interrupt may no longer take the prompt back
            keep_prompt(agent, turn)
        agent.outcome = Outcome("pending", turn.answer.text)
        keep_receipts(agent)
        count_working(agent, -1)


class Resumed(Record, tag="resumed"):
    def apply(self, agent: AgentState) -> None:
        turn_of(agent).parked = False
        count_working(agent, +1)


class Stopped(Record, tag="stopped"):
    """The turn is told to end. Its requests, and those of the turns it delegated, are withdrawn at once."""

    of_turn = True
    outcome: Outcome

    def apply(self, agent: AgentState) -> None:
        turn = turn_of(agent)
        turn.stop = self.outcome
        for asked in reversed(list(turn.requests)):
            agent.run.set_request(asked.agent, asked.call, None)


class Ended(Record, tag="ended"):
    """The turn is over, and leaves a transcript that is valid to send. `partial` is a streamed answer's start.

    A turn that is interrupted before its first reply leaves no trace, unless it `keeps_prompt`.
    """

    of_turn = True
    outcome: Outcome
    partial: str = ""
    keeps_prompt: bool = False

    def apply(self, agent: AgentState) -> None:
        turn, outcome = turn_of(agent), self.outcome
        if turn.submitted:
            Submitted.write_off(agent, turn)
        for call in turn.calls:
            if call.result is None:
                not_run = ToolResult(f"not run: the turn was stopped ({outcome.limit or outcome.status})", True)
                finish(agent, turn, call, UNKNOWN if call.started else not_run)
                if isinstance(call, PlannedCall):
                    call.was_cut = call.is_to_be_retried = True
        left_out = outcome.status == "interrupted" and not (turn.replies or self.partial or self.keeps_prompt)
        if self.partial:
            agent.transcript.say({"role": "assistant", "content": self.partial})
        elif left_out:
            agent.transcript.replace(turn.undo.before[: turn.undo.mark])
            since, agent.inbox = agent.inbox, turn.undo.letters
            for letter in since:
                agent.inbox = filed(agent.inbox, letter)
            if agent.transcript.history is not None:
                del agent.transcript.history[turn.undo.history_mark :]
            if turn.undo.late_results:
                agent.transcript.say(turn.undo.late_results)
        if turn.unread:
            say_unread(agent, turn)
        if not turn.parked:
            count_working(agent, -1)
        if agent.kind in ("spawned", "called"):
            agent.run.last_status = outcome.status
        if agent.spawn.is_proxy:
            _settle_spare_answers(agent, outcome)
        if outcome.status not in ("done", "pending") and not (left_out or turn.body or agent.spawn.is_proxy):
            agent.latest.unfinished = Progress(turn.replies, turn.answer.text, turn.spare_answers)
        else:
            agent.plan = None
        agent.turn = None
        settle_wakes(agent, outcome, 1, left_out)


def _settle_spare_answers(proxy: AgentState, outcome: Outcome) -> None:
    """A proxy that fails leaves its agents' answers to its principal's turn. One that succeeds has used them up."""
    if (turn := proxy.principal.turn) and proxy.plan:
        steps = (step for step in proxy.plan.results if step.recipe)
        own = {step.key + step.recipe: step.result.output for step in steps if step.result and not step.result.is_error}
        spare = turn.spare_answers or {}
        turn.spare_answers = (
            {key: spare[key] for key in spare.keys() - own} if outcome.status == "done" else spare | own
        )
