"""One page's event stream: the fragments that differ from what the page has.

An event is `{"status", "problem", "clock", ..., "regions": {name: {"order"?: [key, ...], "html": {key: fragment}}}}`.
A region is a list of fragments, and `order` is sent only when it has changed.
"""

import json
import time
from collections.abc import Iterable, Iterator
from typing import Any

import anyio
import anyio.lowlevel
import attrs

from .... import ToolnexusError
from ....agents import Agent
from ....stores import Scheduled
from ..._agent_tree import UNDER_WAY
from ..._html._board import Board, PageNode
from ..._html._markup import Html, tag
from ..._html._meters import Caps, meter, meters
from ..._html._requests import request_card
from ..._html._transcript import ending, transcript
from ..._html._tree import axis, row, tally
from ..._html._words import gist, moment
from .._access import Access
from .._http import Emit, explain
from ._live_board import POLL_SECONDS, LiveBoard

FRAME_SECONDS = 0.05  # the least time between two events
TICK_SECONDS = 0.25  # the most while a turn runs, so that the timeline moves
SILENCE_SECONDS = 10  # after which the page says how long it has been
MAX_CARDS = 20
MAX_SCHEDULED = 100

Fragments = Iterable[tuple[str, Html]]


@attrs.frozen
class View:
    """With `agent`, the stream has that agent's transcript and nothing else."""

    agent: str | None = None
    whole: bool = False  # no part of the transcript is folded away
    all_turns: bool = False  # the tree has the agents of earlier messages too


class Feed:
    def __init__(self, access: Access, live: LiveBoard, view: View) -> None:
        self._access, self._live, self._view = access, live, view
        budgets = {name: each.budget for name, each in team_of(access.agent).items()}
        self._caps = Caps(access.service.options.get("budget"), access.service.message_budget, budgets)
        self._with_errors = access.caller.operator
        self._sent: dict[str, dict[str, Html]] = {}
        self._sent_facts: dict[str, Any] = {}
        self._allowances: list[Html] = []
        self._allowances_read = -POLL_SECONDS

    async def run(self, emit: Emit) -> None:
        """Send events until the app closes. The longer a rendering took, the longer the pause after it."""
        live = self._live
        while not self._access.service.closed.is_set():
            problem = ""
            try:
                await live.refresh()
                await self._read_allowances()
            except ToolnexusError as error:
                problem = self._sent_facts.get("problem") or explain(error)[1]  # which logs it, once
            if self._access.service.draining.is_set() and (problem or live.status not in ("running", "done")):
                return  # a turn that the shutdown stops has not ended: the next process reports on it
            changed, began = live.changed, time.thread_time()
            event = await self._difference(problem or live.problem)
            cost = time.thread_time() - began
            if event:
                await emit(event)
            await anyio.sleep(min(max(FRAME_SECONDS, 4 * cost), POLL_SECONDS))
            with anyio.move_on_after(TICK_SECONDS if live.status == "running" else POLL_SECONDS):
                await changed.wait()

    async def _difference(self, problem: str) -> dict[str, Any] | None:
        board = self._live.board
        facts: dict[str, Any] = {"status": self._live.status, "problem": problem}
        regions = self._overview(board, facts) if self._view.agent is None else self._one_agent(board)
        changes = {name: change for name, parts in regions.items() if (change := await self._changes(name, parts))}
        if not changes and facts == self._sent_facts:
            return None
        self._sent_facts = facts
        return {**facts, "regions": changes}

    async def _changes(self, region: str, fragments: Fragments) -> dict[str, Any] | None:
        new: dict[str, Html] = {}
        rested = time.monotonic()
        for key, html in fragments:
            new[key] = html
            if time.monotonic() - rested > 0.01:  # the first drawing of a long conversation must not stall the others
                await anyio.lowlevel.checkpoint()
                rested = time.monotonic()
        old, self._sent[region] = self._sent.get(region), new
        change: dict[str, Any] = {
            "html": {key: str(html) for key, html in new.items() if not old or old.get(key) != html}
        }
        if old is None or list(old) != list(new):
            change["order"] = list(new)
        return change if change["html"] or "order" in change else None

    def _overview(self, board: Board, facts: dict[str, Any]) -> dict[str, Fragments]:
        origin = 0.0 if self._view.all_turns else board.origin
        nodes = [node for node in board.root.subtree() if node.parent and _has_worked_since(node, origin)]
        length, labels = axis(board.now() - origin)
        facts["clock"] = {"origin": origin, "length": length, "now": round(board.now(), 3)}
        facts["agents"], facts["requests"] = len(nodes), len(board.requests.keys() - self._live.answered())
        facts["silence"] = _silence(nodes, int(self._live.silence()), is_followed=self._live.is_followed)
        scheduled = self._live.scheduled()
        is_answer_queued = any(turn.answers and not turn.has_begun for turn in self._live.turns()[1:])
        gauges = [*meters(board, self._caps, live=True), *self._allowances]
        return {
            "chat": self._transcript(board, board.top, is_chat=True) if board.top else (),
            "requests": _cards(board, self._live.answered(), is_answer_queued=is_answer_queued),
            "scheduled": _waiting(scheduled),
            "meters": ((str(place), html) for place, html in enumerate(gauges)),
            "tally": ((status, _chip(status, count)) for status, count in tally(nodes)),
            "axis": [("labels", labels)],
            "tree": ((node.id, self._row(node)) for node in nodes),
        }

    def _one_agent(self, board: Board) -> dict[str, Fragments]:
        if (node := board.nodes.get(self._view.agent or "")) is None:
            return {"detail-meters": (), "detail": [("gone", tag("p.dim", "This agent is not in the conversation."))]}
        gauges = meters(board, self._caps, live=True, of=node)
        return {
            "detail-meters": ((str(place), html) for place, html in enumerate(gauges)),
            "detail": self._transcript(board, node, is_chat=False),
        }

    def _transcript(self, board: Board, node: PageNode, *, is_chat: bool) -> Fragments:
        yield from transcript(node, whole=self._view.whole, with_errors=self._with_errors, with_soul=not is_chat)
        if notice := ending(board, node, self._caps, with_errors=self._with_errors, can_retry=is_chat):
            yield "ending", notice

    def _row(self, node: PageNode) -> Html:
        if self._with_errors not in node.html:
            cap = budget.max_tokens if (budget := self._caps.agents.get(node.agent)) else None
            node.html[self._with_errors] = row(node, live=True, with_errors=self._with_errors, cap=cap)
        return node.html[self._with_errors]

    async def _read_allowances(self) -> None:
        if self._view.agent is not None or time.monotonic() - self._allowances_read < POLL_SECONDS:
            return
        access, gauges = self._access, []
        for allowance in (*(access.service.options.get("allowances") or ()), *access.caller.allowances):
            spent = await access.store.spent(allowance.name) if access.store else allowance
            for used, cap in (spent.cost_usd, allowance.max_cost_usd), (spent.tokens, allowance.max_tokens):
                if cap is not None:
                    gauges.append(meter(allowance.name, used, cap, live=True, scope="allowance"))
        self._allowances, self._allowances_read = gauges, time.monotonic()


def _has_worked_since(node: PageNode, origin: float) -> bool:
    if node.status in UNDER_WAY or node.spawned >= origin or node.id.count("/") == 1:
        return True
    return any(bar.end is None or bar.end > origin for bar in node.bars)


def _silence(nodes: list[PageNode], seconds: int, *, is_followed: bool) -> str:
    if seconds < SILENCE_SECONDS:
        return ""
    is_the_model = any(node.status == "running" and not node.calls for node in nodes)
    length = f"{seconds} s" if seconds < 120 else f"{seconds // 60} min"
    if not is_followed:  # a store does not hear of a reply until it is whole
        return f"No step has finished for {length}."
    return f"The model has been silent for {length}." if is_the_model else f"No news from the tools for {length}."


def _chip(status: str, count: int) -> Html:
    label = tag("span.dot"), f"{count:,} {status}"
    return tag("button.chip", label, data_status=status, data_action="filter", title=f"Show only those: {status}")


def _cards(board: Board, answered: set[str], *, is_answer_queued: bool) -> Iterator[tuple[str, Html]]:
    if is_answer_queued:
        yield "queued", tag("p.notice", tag("b", "Answered."), " The answer takes effect when the running work pauses.")
    requests = [request for request in board.requests.values() if request.id not in answered]
    for request in requests[:MAX_CARDS]:
        yield request.id, request_card(request, live=True)
    approvals = sum(request.kind == "approval" for request in requests[:MAX_CARDS])
    if approvals > 1 or len(requests) > MAX_CARDS:
        button = tag("button", f"Approve these {approvals}", data_action="approve-all") if approvals > 1 else None
        rest = f"{len(requests) - MAX_CARDS:,} more wait behind them." if len(requests) > MAX_CARDS else None
        yield "all", tag("p.all", button, tag("span.dim", rest))


def _waiting(scheduled: list[Scheduled]) -> Iterator[tuple[str, Html]]:
    for entry in scheduled[:MAX_SCHEDULED]:
        if entry.cron:
            when = f"Repeats: {entry.cron} ({entry.timezone or 'UTC'}), next on {moment(entry.due)}"
        else:
            when = f"Scheduled for {moment(entry.due)}" if entry.due > time.time() else "Waits for its turn"
        text = ("An answer: yes" if entry.answer.ok else "An answer: no") if entry.answer else gist(entry.text, 500)
        about = tag("div", tag("small", when), tag("p", text or "A message with no text", dir="auto"))
        cancel = tag("button", "Cancel", data_action="cancel", data_message=json.dumps(entry.message_id))
        yield ascii(entry.message_id), tag("div.scheduled", about, cancel)
    if len(scheduled) > MAX_SCHEDULED:
        yield "more", tag("p.dim", f"{len(scheduled) - MAX_SCHEDULED:,} more come later.")


def team_of(agent: Agent[Any]) -> dict[str, Agent[Any]]:
    """The agent, its team and its handoffs, recursively, by name."""
    found, waiting = {}, [agent]
    while waiting:
        if (member := waiting.pop(0)).name not in found:
            found[member.name] = member
            waiting += [*member.team, *member.handoffs]
    return found
