"""Every change to a run's state, as a record that applies itself to one agent.

The live runtime and a restore make the same `apply` calls in the same order, so a journal is just these records
written down. Their tags and fields are the stored format (docs/durability.md): a change to those needs a new format
version.
"""

import itertools
from collections.abc import Sequence
from decimal import Decimal
from operator import attrgetter
from typing import Any, ClassVar

import msgspec

from ._budget import NO_BUDGET, Budget, Estimate, added, fields_set, tighter
from ._changes import (
    answer_digest,
    count_working,
    filed,
    finish,
    joined,
    keep_prompt,
    keep_receipts,
    say_results,
    say_unread,
    set_budget,
    settle_wakes,
    spent_so_far,
    turn_of,
    vetted,
    with_soul,
)
from ._dialogue import assembled
from ._inbox import InboxItem, render
from ._messages import EXACT, Message, Stop, Usage
from ._results import Answer, Request, ToolResult
from ._state import (
    NO_ORIGIN,
    ZERO,
    AgentState,
    Call,
    Content,
    Kind,
    Origin,
    Outcome,
    Plan,
    PlannedCall,
    Progress,
    RunKind,
    StoredAllowance,
    Terms,
    Turn,
    extended,
)

UNKNOWN = ToolResult("outcome unknown: the call was cut off, and may or may not have taken effect", True)
STILL_WAITS = ToolResult(
    "not finished: it still waits for approval. Do not call it again; its result will come as mail"
)


class Record(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    of_turn: ClassVar[bool] = False  # it only says how far a turn has come

    def apply(self, agent: AgentState) -> None:
        raise NotImplementedError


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
        child.is_proxy = self.is_proxy
        agent.principal.started += not self.is_proxy
        child.key, child.has_deps, child.prompt = self.key, self.has_deps, self.prompt
        child.terms, child.inherits_deps = self.terms, self.inherits_deps
        if self.nonce or agent.nonce:
            child.nonce = self.nonce or agent.nonce
        if self.budget or self.defined:
            set_budget(child, self.budget or NO_BUDGET, self.defined or NO_BUDGET)
        for message in self.messages:
            child.say(message)
        if not self.foreign:
            child.soul = self.messages[0]["content"] if self.messages and self.messages[0]["role"] == "system" else ""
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
            turn.tasks = turn.tasks or {}
            turn.tasks[id] = call
        child.call, call.children = call, extended(call.children, [child])


class Redefined(Record, tag="redefined"):
    """The code that restored the agent has another soul or another budget than the code before."""

    soul: str | None = None
    budget: Budget | None = None

    def apply(self, agent: AgentState) -> None:
        if self.budget:
            set_budget(agent, agent.given_budget, self.budget)
            agent.out_of_calls = False
        if self.soul is None:
            return
        if turn := agent.turn:
            turn.before = with_soul(turn.before[: turn.mark], agent.soul, self.soul)
            turn.mark = len(turn.before)
        agent.replace_transcript(with_soul(agent.messages, agent.soul, self.soul))
        if agent.history is not None:
            length, agent.history = len(agent.history), with_soul(agent.history, agent.soul, self.soul)
            if turn:
                turn.history_mark += len(agent.history) - length
        agent.soul = self.soul


class OnSpawnDone(Record, tag="greeted"):
    """`on_spawn` has run."""

    def apply(self, agent: AgentState) -> None:
        agent.on_spawn_done = True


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


class Woken(Record, tag="wake"):
    of_turn = True
    prompt: Content | None = None
    origin: Origin | None = None

    def apply(self, agent: AgentState) -> None:
        agent.wakes, agent.origins = (*agent.wakes, self.prompt), (self.origin,) if self.origin else ()
        if agent.call and agent.call.held_by == "turn" and agent.parent:
            turn_of(agent.parent).active_tasks += 1
        if agent.answered and self.prompt is not None:
            agent.answered = ()
        if agent.prompt is None:
            agent.prompt = self.prompt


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
        agent.plan = agent.plan if self.planned and prompt is None and agent.unfinished else None
        agent.wakes, agent.calls_made, agent.unfinished = agent.wakes[1:], (), None
        agent.turn = Turn(agent.messages, len(agent.messages), letters, len(agent.history or ()), self.body)
        count_working(agent, +1)
        if self.planned:
            return _take_up_plan(agent, agent.turn, prompt)
        if self.body:
            return
        agent.inbox, agent.turn.keeps_prompt = (), bool(self.detached or (prompt is None and agent.origins))
        if letters:
            mail = render(item for item, _ in letters)
            prompt = joined(mail, prompt) if prompt and self.mail_first else joined(prompt or "", mail)
        if prompt is not None:
            agent.task = prompt
        if self.detached:
            self._take_up_steps(agent, agent.turn)
        elif prompt is None:
            _ask_to_go_on(agent)
        if prompt is not None:
            agent.say({"role": "user", "content": prompt})

    def _take_up_steps(self, agent: AgentState, turn: Turn) -> None:
        calls = [call for call in agent.detached if call.number in self.detached]
        agent.detached = [call for call in agent.detached if call not in calls]
        origins = [call.origin for call in calls if call.origin != NO_ORIGIN]
        if agent.origin.message_id is None:  # the turn belongs to the messages that made these calls
            agent.origins = sorted([*origins, *agent.origins], key=lambda origin: origin.message_id is None)
        else:  # they bring their deps and allowances, and keep the results that they have
            agent.origins = [*agent.origins, *(msgspec.structs.replace(each, message_id=None) for each in origins)]
        for index, call in enumerate(calls):
            call.index, call.held_by, call.ready = index, "reply", True
        turn.calls, turn.ready, turn.unfinished, turn.late = calls, list(calls), len(calls), True
        agent.calls_made = list(calls)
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
        agent.plan, agent.task = Plan(), prompt or ""
        agent.say({"role": "user", "content": agent.task})
    turn.calls, turn.keeps_prompt = agent.plan.steps, True


def _ask_to_go_on(agent: AgentState) -> None:
    """Providers refuse a transcript that leaves nothing to answer."""
    if not (agent.messages and agent.messages[-1]["role"] in ("user", "tool")):
        agent.say({"role": "user", "content": "Continue."})


class Reopened(Record, tag="reopened"):
    """The latest turn, which had ended without an answer, goes on."""

    def apply(self, agent: AgentState) -> None:
        progress, agent.unfinished = agent.unfinished, None
        if progress is None or agent.turn:
            raise LookupError(f"{agent.id} has no turn to reopen")
        if agent.plan is None:
            _ask_to_go_on(agent)
        agent.turn = turn = Turn(agent.messages, len(agent.messages), (), len(agent.history or ()))
        turn.steps, turn.text, turn.keeps_prompt = progress.replies, progress.text, True
        turn.spare_answers = progress.spare_answers
        turn.calls = agent.plan.steps if agent.plan else ()
        count_working(agent, +1)


class Abandoned(Record, tag="abandoned"):
    """The latest turn, which had ended without an answer, was interrupted afterwards. So it cannot be reopened."""

    def apply(self, agent: AgentState) -> None:
        assert agent.outcome is not None
        agent.unfinished, agent.outcome = None, Outcome(agent.outcome.status, agent.outcome.text)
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
        waiting += [task for task in (turn.tasks or {}).values() if task.children[0].is_active]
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
            agent.outcome = Outcome("pending", turn.text)
            keep_receipts(agent)
        agent.detached, agent.origins = [*agent.detached, *waiting], ()
        turn.calls = turn.ready = turn.ready_tasks = turn.requests = ()
        turn.active_tasks = 0


class Delivered(Record, tag="delivered"):
    """The model gets the unread results of its background tasks."""

    def apply(self, agent: AgentState) -> None:
        turn = turn_of(agent)
        turn.final = turn.delivered = False
        say_unread(agent, turn)


class Steered(Record, tag="steered"):
    """The running turn takes the items that steer."""

    def apply(self, agent: AgentState) -> None:
        turn, taken = turn_of(agent), [letter for letter in agent.inbox if letter[1]]
        agent.inbox = [letter for letter in agent.inbox if not letter[1]]
        turn.letters = [*turn.letters, *taken]
        turn.final = turn.delivered = False
        agent.say({"role": "user", "content": render(item for item, _ in taken)})


class Rewrote(Record, tag="rewrote"):
    """`before_llm` replaced the transcript. A part is a new message, or a slice of the old transcript."""

    parts: list[tuple[int, int] | Message]

    def apply(self, agent: AgentState) -> None:
        agent.replace_transcript(assembled(self.parts, agent.messages))


class Spent(Record, tag="spent"):
    """One attempt at a model call was billed, or is taken to be."""

    usage: Usage | None = None
    estimated: int = 0
    estimated_usd: Decimal = ZERO

    def apply(self, agent: AgentState) -> None:
        usage = self.usage
        if usage:
            agent.own_tokens += usage.total_tokens
        payer: AgentState | None = agent
        while payer:
            if usage:
                payer.prompt_tokens += usage.prompt_tokens
                payer.completion_tokens += usage.completion_tokens
                payer.total_tokens += usage.total_tokens
                payer.cache_read_tokens += usage.cache_read_tokens
                payer.cache_write_tokens += usage.cache_write_tokens
                payer.reasoning_tokens += usage.reasoning_tokens
                if usage.cost is None:
                    payer.unpriced = True
                else:
                    payer.priced_usd = EXACT.add(payer.priced_usd, usage.cost)
            else:
                payer.estimated_tokens += self.estimated
                if self.estimated_usd:
                    payer.estimated_usd = EXACT.add(payer.estimated_usd, self.estimated_usd)
            payer = payer.parent


class InFlight(Record, tag="inflight"):
    """A model call with this estimate leaves. When it ends, the same amounts are recorded with a minus."""

    tokens: int
    usd: Decimal = ZERO

    def apply(self, agent: AgentState) -> None:
        before = agent.in_flight or Estimate(0)
        tokens = before.tokens + self.tokens
        agent.in_flight = Estimate(tokens, EXACT.add(before.usd or ZERO, self.usd)) if tokens else None


class Submitted(Record, tag="submitted"):
    """The turn's model call is in a provider's batch, and `ticket` is how to collect it. With none, it no longer is."""

    ticket: str | None = None
    tokens: int = 0
    usd: Decimal = ZERO

    def apply(self, agent: AgentState) -> None:
        turn_of(agent).submitted = (self.ticket, Estimate(self.tokens, self.usd)) if self.ticket else None

    @staticmethod
    def write_off(agent: AgentState, turn: Turn) -> None:
        """Charge the estimate of a call that the turn will never collect."""
        assert turn.submitted
        (_, cost), turn.submitted = turn.submitted, None
        Spent(None, cost.tokens, cost.usd or ZERO).apply(agent)


class NestedWork(Record, tag="nested"):
    """What a run inside one of the agent's tools has used. It counts as a child's would."""

    usage: Usage | None = None
    estimated: int = 0
    estimated_usd: Decimal = ZERO
    unbilled: bool = False
    tool_calls: int = 0
    runs: int = 0

    def apply(self, agent: AgentState) -> None:
        own_tokens = agent.own_tokens
        Spent(self.usage, self.estimated, self.estimated_usd).apply(agent)
        agent.own_tokens = own_tokens
        agent.spawned += self.runs
        agent.principal.started += self.runs
        payer: AgentState | None = agent
        while payer:
            payer.tool_calls += self.tool_calls
            payer.unpriced |= self.unbilled
            payer = payer.parent


class Replied(Record, tag="replied"):
    message: Message
    stop: Stop = "end"
    offered: list[str] | None = None
    unbilled: bool = False  # it came with no usage, so its cost is not known

    def apply(self, agent: AgentState) -> None:
        payer = agent if self.unbilled else None
        while payer and not payer.unpriced:
            payer.unpriced, payer = True, payer.parent
        turn, made = turn_of(agent), self.message.get("tool_calls") or ()
        if turn.submitted:
            Submitted.write_off(agent, turn)
        agent.say(self.message)
        agent.turns += 1
        turn.steps += 1
        turn.final = not made and self.stop == "end"
        text = self.message.get("content") or ""
        if text or turn.final:
            turn.text = text
        if self.stop not in ("end", "pause"):
            turn.cut = self.stop
        if made:
            calls: list[Call] = []
            by = agent.speaker.name if agent.speaker else ""
            for call in made:
                agent.numbered += 1
                function = call["function"]
                calls.append(Call(agent.numbered, len(calls), call["id"], function["name"], function["arguments"], by))
            turn.calls, turn.ready, turn.unfinished, turn.offered = calls, calls.copy(), len(calls), self.offered


class Rejected(Record, tag="rejected"):
    """The answer goes back to the model. `attempt` says that the completion gate sent it."""

    reason: str
    attempt: bool = False

    def apply(self, agent: AgentState) -> None:
        turn = turn_of(agent)
        turn.final = turn.delivered = False
        turn.rejections += self.attempt
        agent.say({"role": "user", "content": self.reason})


class AskedAgain(Record, tag="again"):
    """The reply was empty, so the model is asked once more, with this `text`."""

    text: str

    def apply(self, agent: AgentState) -> None:
        turn = turn_of(agent)
        turn.final, turn.asked_again_at = False, turn.steps + 1
        agent.say({"role": "user", "content": self.text})


class Refused(Record, tag="refused"):
    """The messages at these `places` of the transcript are marked as refused. With no `cause`, they lose the mark."""

    places: list[int]
    cause: str | None = None

    def apply(self, agent: AgentState) -> None:
        messages = agent.messages.copy()  # the history shares the messages, and stays as it is
        for at in self.places:
            unmarked = {key: value for key, value in messages[at].items() if key != "refused"}
            messages[at] = unmarked | {"refused": self.cause} if self.cause else unmarked
        agent.replace_transcript(messages)


class Admitted(Record, tag="admitted"):
    """The next `count` open calls are counted, and may run. `refused` says that the rest may not."""

    count: int
    refused: bool = False

    def apply(self, agent: AgentState) -> None:
        turn = turn_of(agent)
        waiting = () if agent.plan else turn.calls  # a plan's steps are counted one by one, as each starts
        calls = [call for call in waiting if call.result is None and not call.admitted][: self.count]
        for call in calls:
            call.admitted = True
        agent.calls_made = extended(agent.calls_made, calls)
        turn.refused = self.refused
        payer: AgentState | None = agent
        while payer:
            payer.tool_calls += self.count
            payer = payer.parent


class Asked(Record, tag="asked"):
    """A gate, or the tool `itself`, wants an answer. `args` are those that `before_tool` put in.

    `in_full` says that the request's arguments have every default filled in. If the same party has asked before, the
    answer that it got no longer counts.
    """

    call: int
    request: Request
    itself: bool = False
    args: dict[str, Any] | None = None
    in_full: bool = False

    def apply(self, agent: AgentState) -> None:
        call = vetted(agent, self.call, self.args)
        call.asks_itself, call.started = self.itself, False
        call.asked, call.shown, call.shown_in_full = self.request, self.request.args, self.in_full
        if call.own_answer if self.itself else call.gate_answer:
            call.edited = call.edited and self.args is None
            call.gate_answer, call.own_answer = (call.gate_answer, None) if self.itself else (None, call.own_answer)
        agent.run.set_request(agent, call, self.request)


class Answered(Record, tag="answered"):
    answer: Answer

    def apply(self, agent: AgentState) -> None:
        call = agent.run.requests[self.answer.id].call
        agent.run.set_request(agent, call, None)
        *_, top = agent.delegation_chain()
        top.answered = [*top.answered[-63:], answer_digest(self.answer)]
        if self.answer.ok and self.answer.args not in (None, call.shown):
            call.args, call.shown, call.edited = self.answer.args, None, True
        if call.asks_itself:
            call.own_answer = self.answer
        else:
            call.gate_answer = self.answer


class Started(Record, tag="started"):
    """The tool is about to run."""

    call: int
    args: dict[str, Any] | None = None

    def apply(self, agent: AgentState) -> None:
        vetted(agent, self.call, self.args).started = True


class Finished(Record, tag="finished"):
    """A call has its result. With `final` it was `final_result`, and that is the answer's JSON.

    `collected` are the numbers of the background results that it holds.
    """

    call: int
    result: ToolResult
    final: str | None = None
    collected: Sequence[int] = ()

    def apply(self, agent: AgentState) -> None:
        turn = turn_of(agent)
        if self.final is not None:
            turn.final, turn.delivered, turn.text = True, True, self.final
        for number in self.collected:
            (turn.unread or {}).pop(number)
        if agent.run.has_crashed and self.result != UNKNOWN:
            for link in agent.delegation_chain():
                if link.turn:
                    link.turn.crashes = 0
        finish(agent, turn, turn.calls[self.call], self.result)


class InvalidOutput(Record, tag="invalid"):
    """A reply was meant as the answer, and is not of the output type."""

    def apply(self, agent: AgentState) -> None:
        turn_of(agent).invalid_outputs += 1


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
        if not turn.steps:  # the host is given a result, so an interrupt may no longer take the prompt back
            keep_prompt(agent, turn)
        agent.outcome = Outcome("pending", turn.text)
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
        left_out = outcome.status == "interrupted" and not (turn.steps or self.partial or self.keeps_prompt)
        if self.partial:
            agent.say({"role": "assistant", "content": self.partial})
        elif left_out:
            agent.replace_transcript(turn.before[: turn.mark])
            since, agent.inbox = agent.inbox, turn.letters
            for letter in since:
                agent.inbox = filed(agent.inbox, letter)
            if agent.history is not None:
                del agent.history[turn.history_mark :]
            if turn.late_results:
                agent.say(turn.late_results)
        if turn.unread:
            say_unread(agent, turn)
        if not turn.parked:
            count_working(agent, -1)
        if agent.kind in ("spawned", "called"):
            agent.run.last_status = outcome.status
        if agent.is_proxy:
            _settle_spare_answers(agent, outcome)
        if outcome.status not in ("done", "pending") and not (left_out or turn.body or agent.is_proxy):
            agent.unfinished = Progress(turn.steps, turn.text, turn.spare_answers)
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


class Extended(Record, tag="extended"):
    """The agent gets more budget. With `replace`, continued work gets this budget in place of its previous one."""

    budget: Budget
    replace: bool = False

    def apply(self, agent: AgentState) -> None:
        if self.replace:
            set_budget(agent, self.budget, agent.defined_budget)
        else:
            agent.extra = added(agent.extra, self.budget)
        if self.replace or self.budget.max_tool_calls:
            agent.out_of_calls = False


class Budgeted(Record, tag="budgeted"):
    """The next wake has this budget, counted from what has been spent so far.

    With `again` it changes the caps of the latest wake, which are counted from where they were.
    """

    budget: Budget
    again: bool = False

    def apply(self, agent: AgentState) -> None:
        # What `on_budget` added to the last message's caps goes with them.
        lasting = {
            name: getattr(agent.extra, name) for name in fields_set(tighter(agent.given_budget, agent.defined_budget))
        }
        spent = fields_set((self.again and agent.budget_start) or spent_so_far(agent))
        caps = fields_set(self.budget)
        for name in caps.keys() & spent.keys():
            caps[name] = max(caps[name] + spent[name] - (lasting.get(name) or 0), 0)
        if self.again and Budget(**(caps := fields_set(agent.message_budget) | caps)) == agent.message_budget:
            return
        agent.extra = Budget(**lasting) if any(lasting.values()) else NO_BUDGET
        agent.message_budget, agent.budget_start = (Budget(**caps), Budget(**spent)) if caps else (NO_BUDGET, None)
        set_budget(agent, agent.given_budget, agent.defined_budget)
        agent.out_of_calls = False


class JobProgress(Record, tag="job_progress"):
    """Whether this job still lacks answers, which keeps its run from `prune`."""

    lacks_answers: bool

    def apply(self, agent: AgentState) -> None:
        agent.lacks_answers = self.lacks_answers


class Adopted(Record, tag="adopted"):
    """A job's items that recorded no recipe, and have this soul, count as asked under this recipe."""

    soul: str
    recipe: str

    def apply(self, agent: AgentState) -> None:
        agent.run.adopted[f"{agent.id} {self.soul}"] = self.recipe


class Drawing(Record, tag="drawing"):
    """The agent's subtree draws on these allowances: each a name, spelled in ASCII, with its caps."""

    allowances: list[StoredAllowance]

    def apply(self, agent: AgentState) -> None:
        agent.allowances = self.allowances


class OutOfCalls(Record, tag="outofcalls"):
    """The agent's `max_tool_calls` has refused a call in its subtree."""

    def apply(self, agent: AgentState) -> None:
        agent.out_of_calls = True


class Timed(Record, tag="timed"):
    """The time used so far under the agent's `max_wall_ms`."""

    wall_ms: float

    def apply(self, agent: AgentState) -> None:
        agent.wall_ms = self.wall_ms
