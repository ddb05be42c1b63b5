"""The records of a tool call, from its admission to its result."""

from collections.abc import Sequence
from typing import Any

from ..._values._results import Answer, Request, ToolResult
from .._changes import (
    answer_digest,
    finish,
    turn_of,
    vetted,
)
from .._state import AgentState, extended
from ._record import Record

UNKNOWN = ToolResult("outcome unknown: the call was cut off, and may or may not have taken effect", True)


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
        agent.latest.calls_made = extended(agent.latest.calls_made, calls)
        turn.refused = self.refused
        payer: AgentState | None = agent
        while payer:
            payer.spend.tool_calls += self.count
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
        call.approval.asks_itself, call.started = self.itself, False
        call.approval.asked, call.approval.shown, call.approval.shown_in_full = (
            self.request,
            self.request.args,
            self.in_full,
        )
        if call.approval.own_answer if self.itself else call.approval.gate_answer:
            call.approval.edited = call.approval.edited and self.args is None
            call.approval.gate_answer, call.approval.own_answer = (
                (call.approval.gate_answer, None) if self.itself else (None, call.approval.own_answer)
            )
        agent.run.set_request(agent, call, self.request)


class Answered(Record, tag="answered"):
    answer: Answer

    def apply(self, agent: AgentState) -> None:
        call = agent.run.requests[self.answer.id].call
        agent.run.set_request(agent, call, None)
        *_, top = agent.delegation_chain()
        top.latest.answered = [*top.latest.answered[-63:], answer_digest(self.answer)]
        if self.answer.ok and self.answer.args not in (None, call.approval.shown):
            call.args, call.approval.shown, call.approval.edited = self.answer.args, None, True
        if call.approval.asks_itself:
            call.approval.own_answer = self.answer
        else:
            call.approval.gate_answer = self.answer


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
            turn.answer.final, turn.answer.delivered, turn.answer.text = True, True, self.final
        for number in self.collected:
            (turn.unread or {}).pop(number)
        if agent.run.has_crashed and self.result != UNKNOWN:
            for link in agent.delegation_chain():
                if link.turn:
                    link.turn.crashes = 0
        finish(agent, turn, turn.calls[self.call], self.result)
