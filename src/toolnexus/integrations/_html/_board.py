"""The data behind a run's page: the tree of agents, with each one's transcript and timeline, and the open requests.

Times are seconds of work. The clock stands still while no turn runs, so an hour's wait for an approval takes no room.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from ... import Answer, Request, agents
from ...stores import RunView, StoredHandle
from .._agent_tree import UNDER_WAY, AgentTree, Node, Spend, is_wait
from ._entries import Entry, Kind, read_handle, read_messages, stored_call
from ._markup import Html
from ._timeline import Bar, Clock, working_time


@attrs.define(eq=False)
class PageNode(Node):
    """Its `status` can also be "expired": it waited for an answer that did not come in time."""

    entries: list[Entry] = attrs.Factory(list)
    open_calls: dict[str, Entry] = attrs.Factory(dict)  # by the call's id in the transcript
    spawned: float = 0
    bars: list[Bar] = attrs.Factory(list)
    open_bars: dict[str | None, Bar] = attrs.Factory(dict)  # by the call's id, and `None` for the turn
    streamed: int = 0  # the entries at the end that the reply in progress has made
    held: list[Entry] = attrs.Factory(list)  # what the user has said during that reply
    retrying: str = ""  # the error of a model call that is being made again
    html: dict[bool, Html] = attrs.Factory(dict)  # its row, without and with errors' texts. A change clears it


class Board(AgentTree[PageNode]):
    def __init__(self) -> None:
        super().__init__(PageNode)
        self.requests: dict[str, Request] = {}
        self.origin = 0.0  # when the latest message's work began
        self.spent_before = Spend()  # and what had been spent by then
        self._finished: set[str] = set()  # calls that have had a result since the board was read
        self._cut: set[str] = set()  # children that waited when an edit took messages back
        self._worked = 0.0
        self._running_since: float | None = None

    @classmethod
    def of(cls, run: RunView) -> "Board":
        board, is_live = cls(), run.owned and run.status == "running"
        last = max(run.updated, time.time()) if is_live else run.updated
        clock = working_time(run, last)
        for handle in (run.root, *run.handles):
            _restore_work(board.restore(run, handle), handle, clock, None if is_live else clock(last))
        board._worked = clock(last)
        if is_live:
            board.start_clock()
        if run.handles:
            board._find_latest_message(run.handles[0], clock)
        board.requests = {request.id: request for handle in run.handles for request in handle.requests}
        board.drop_expired_requests()
        return board

    @property
    def top(self) -> PageNode | None:
        """The agent that a conversation is with."""
        return self.root.children[0] if self.root.children else None

    def top_named(self, agent: str) -> PageNode:
        """`top`, which is added if no event has told of it yet."""
        return self.top or self.node(f"root/{agent}.1")

    def now(self) -> float:
        return self._worked + (0 if self._running_since is None else time.monotonic() - self._running_since)

    def start_clock(self) -> None:
        self._worked, self._running_since = self.now(), time.monotonic()

    def stop_clock(self) -> None:
        self._worked, self._running_since = self.now(), None

    def apply(self, event: agents.Event) -> None:
        super().apply(event)
        node = self.nodes[event.handle_id]
        for changed in node.lineage() if isinstance(event, agents.UsageEvent) else [node]:
            changed.html.clear()
        match event:
            case agents.SpawnedEvent():
                node.spawned = self.now()
                if node.prompt:
                    self.say(node, Entry("script" if node.is_script else "user", [node.prompt]))
            case agents.StateEvent(new="running"):
                self._start_bar(node, None, None)
            case agents.StateEvent(new="suspended") | agents.DoneEvent():
                self._pause(node)
            case agents.TextEvent():
                self._stream(node, "assistant", event.delta)
            case agents.ReasoningEvent():
                self._stream(node, "reasoning", event.delta)
            case agents.RetryEvent():
                del node.entries[len(node.entries) - node.streamed :]
                node.streamed, node.retrying = 0, str(event.error)
            case agents.UsageEvent():
                node.retrying = ""
                while node.held:
                    self.say(node, node.held.pop(0))
            case agents.ToolCallEvent():
                call = Entry("call", name=event.name, args=event.args, status="running")
                call.id, call.call_id = event.id, event.call_id
                self.say(node, node.open_calls.setdefault(event.id, call))
                self._start_bar(node, event.id, event.name)
            case agents.ProgressEvent() if event.id in node.open_calls:
                node.open_calls[event.id].add(event.delta)
            case agents.ToolResultEvent() if event.id in node.open_calls:
                node.open_calls.pop(event.id).finish(event.result)
                self._finished.add(event.call_id)
                self._end_bar(node, event.id, "error" if event.result.is_error else "done")
            case agents.PendingEvent(request=request):
                self._end_bar(node, next(iter(_calls_of(node, request)), ""), "pending")

    def say(self, node: PageNode, entry: Entry) -> None:
        node.entries.append(entry)
        node.streamed = 0
        node.html.clear()

    def answer(self, answer: Answer) -> None:
        """Note an answer that is about to be filed. No event tells of it."""
        request = self.requests.get(answer.id)
        if request and answer.ok and (node := self.nodes.get("/".join(request.path))):
            for id, call in _calls_of(node, request).items():
                call.edit(answer.args)
                self._start_bar(node, id, call.name)

    def set_requests(self, requests: Iterable[Request]) -> None:
        """Take the open requests from the conversation, which alone knows them. What waits follows from them."""
        still_open = (each for each in requests if each.call_id not in self._finished)  # a store can lag behind
        old, self.requests = self.requests, {request.id: request for request in still_open}
        asking = {request.call_id for request in self.requests.values()}
        waiting = _paths(self.requests.values())
        expired = _paths(each for each in old.values() if each.id not in self.requests and not _is_open(each))
        for node in self.nodes.values():
            if node.status == "pending" and node.id in expired and node.id not in waiting:
                node.status = "expired"
                node.html.clear()
            elif node.status == "pending" and node.id in self._cut and node.id not in waiting:
                node.status = "interrupted"
                node.html.clear()
            for call in node.open_calls.values():
                if call.call_id in asking or (node.id in waiting and (call.is_deferred or node.status != "running")):
                    call.show("waiting")
                elif node.status in (*UNDER_WAY, "cut off"):
                    call.show("cut off" if node.status == "cut off" else "running")
                elif call.status != "expired":
                    call.show("expired" if node.id in expired else "stopped")

    def drop_expired_requests(self) -> None:
        self.set_requests(filter(_is_open, self.requests.values()))

    def end_waits(self) -> None:
        """No turn runs. So an agent that waits with no request under it was stopped, which no event tells.

        A workflow also waits for a time or for mail, with no request.
        """
        waiting = _paths(self.requests.values())
        for node in self.nodes.values():
            if any(is_wait(call.name, id) and call.name != "ask" for id, call in node.open_calls.items()):
                waiting.update(each.id for each in node.lineage())
        for node in self.nodes.values():
            if node.status == "pending" and node.id not in waiting:
                node.status = "interrupted"
                node.html.clear()
                for call in node.open_calls.values():
                    call.show("stopped")

    def end_turns(self, status: str) -> None:
        """For a turn whose last events never came."""
        for node in self.nodes.values():
            if node.status in ("running", "queued") and node.parent:
                node.status = status
                node.html.clear()
                self._pause(node)

    def go_back(self, top: PageNode, mark: str, later: int) -> None:
        """Take back a message and all that followed it. `later` messages have its `mark` too."""
        same = [place for place, entry in enumerate(top.entries) if entry.is_message and entry.mark == mark]
        if later < len(same):
            del top.entries[same[-1 - later] :]
            self._cut = {node.id for node in top.subtree() if node is not top and node.status == "pending"}

    def begin_message(self) -> None:
        """A new turn begins, with a message's budget of its own. Calls that still wait are deferred."""
        self.origin, self.spent_before = self.now(), attrs.evolve(self.root.spend)
        for call in self.top.open_calls.values() if self.top else ():
            call.is_deferred = True

    def _stream(self, node: PageNode, kind: Kind, delta: str) -> None:
        if not (node.streamed and node.entries[-1].kind == kind):
            node.entries.append(Entry(kind, author=node.successor if kind == "assistant" else ""))
            node.streamed, node.retrying = node.streamed + 1, ""
        node.entries[-1].add(delta)

    def _start_bar(self, node: PageNode, key: str | None, tool: str | None) -> None:
        if key not in node.open_bars:
            node.bars.append(node.open_bars.setdefault(key, Bar(self.now(), tool)))

    def _end_bar(self, node: PageNode, key: str | None, status: str) -> None:
        if bar := node.open_bars.pop(key, None):
            bar.end, bar.status = self.now(), status

    def _pause(self, node: PageNode) -> None:
        """End the open bars of an agent whose turn has ended or waits for an answer."""
        node.streamed, node.retrying = 0, ""
        for key in list(node.open_bars):
            self._end_bar(node, key, node.status)

    def _find_latest_message(self, top: StoredHandle, clock: Clock) -> None:
        """Find when the latest turn began. It may have parked and resumed since."""
        if first := next((span for span in reversed(top.spans) if span.tool is None and not span.resumed), None):
            self.origin = clock(first.start)
            self.spent_before = Spend(first.tokens_before, cost_usd=first.cost_usd_before)
            self.spent_before.tool_calls = first.tool_calls_before


def take_history(node: PageNode, history: list[dict[str, Any]], *, unread: int) -> None:
    """Replace what events have told of a transcript, between turns. `unread` items still wait in the agent's inbox."""
    seen = {entry.id: entry for entry in node.entries if entry.id}  # events tell more of a call than its message
    steering = [entry for entry in node.entries + node.held if entry.is_steering][-unread:] if unread else []
    entries = [seen.get(entry.id, entry) for entry in read_messages(history)]
    node.entries, node.held = [*_with_steps(entries, node.entries), *steering], []
    node.open_calls |= {entry.id: entry for entry in node.entries if entry.status == "waiting"}
    if node.status in UNDER_WAY:
        node.status = "pending" if node.open_calls or node.status == "pending" else "idle"
    node.html.clear()


def _with_steps(entries: list[Entry], shown: list[Entry]) -> Iterator[Entry]:
    """A workflow's steps are in no history. Keep those that were shown, as far as the messages before them remain."""
    rest, known = deque(entries), {entry.id for entry in entries}
    for entry in shown:
        if entry.kind == "call" and entry.id not in known:
            yield entry
        elif rest and (rest[0].kind, rest[0].text) == (entry.kind, entry.text):
            yield rest.popleft()
        else:
            break
    yield from rest


def _restore_work(node: PageNode, handle: StoredHandle, clock: Clock, cut: float | None) -> None:
    node.spawned = clock(handle.created)
    node.entries = read_handle(handle)
    for call in (entry for entry in node.entries if entry.id in handle.calls):
        if stored_call(call, handle.calls[call.id]):
            node.open_calls[call.id] = call
    for span in handle.spans:
        end = cut if span.end is None else clock(span.end)
        node.bars.append(Bar(clock(span.start), span.tool, end, span.status or ("unknown" if end else "running")))


def _calls_of(node: PageNode, request: Request) -> dict[str, Entry]:
    return {id: call for id, call in node.open_calls.items() if call.call_id == request.call_id}


def _is_open(request: Request) -> bool:
    return request.expires_at is None or request.expires_at >= time.time()


def _paths(requests: Iterable[Request]) -> set[str]:
    """The ids of the agents that ask, and of all above them."""
    return {"/".join(request.path[:end]) for request in requests for end in range(2, len(request.path) + 1)}
