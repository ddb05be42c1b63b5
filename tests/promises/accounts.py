"""The books, kept apart from the runtime's: what the model billed, what ran, and what the budgets allow."""

import functools
import math
from collections import Counter

import trio
from promises.setting import TOKEN_PRICE


@functools.lru_cache(4096)
def lineage(id):
    """A handle's id and its ancestors', from the root down."""
    parts = id.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]


def under(id, owner):
    return id == owner or id.startswith(owner + "/")


@functools.lru_cache(4096)
def name_of(id):
    return id.rpartition("/")[2].partition(".")[0]


class Accounts:
    def __init__(self, setting, require):
        self.setting = setting
        self.require = require
        self.given = {"root": setting.budgets["root"]}  # by handle, beside the budget of its agent
        self.added = Counter()  # by handle and field
        self.billed = Counter()  # by handle, for its subtree
        self.own = Counter()
        self.drawn = 0  # from the allowance, which no crash gives back
        self.saved = Counter()  # as much of `billed` as the runtime has said is durable
        self.in_flight = []  # (handle, cost)
        self.peak = 0
        self.calls = {}  # by handle, the numbers of the tool calls that ran in its subtree
        self.replies = Counter()  # by handle and wake
        self.busy = Counter()  # by handle, the model calls and tools under way in its subtree
        self.seconds = Counter()
        self.negotiating = 0
        # The most that the runtime may have counted, for as long as a listener has heard everything.
        self.complete = True
        self.estimated = Counter()
        self.asked_for = Counter()  # tool calls
        self.running = set()
        self.most_seconds = Counter()
        self._counted_to = trio.current_time()

    def cap(self, id, field):
        budgets = self.given.get(id), self.setting.budgets.get(name_of(id))
        caps = [cap for budget in budgets if (cap := getattr(budget, field, None)) is not None]
        return min(caps, default=math.inf) + self.added[id, field]

    def extend(self, id, budget):
        for field in ("max_tokens", "max_tool_calls", "max_wall_ms", "max_turns", "max_children", "max_concurrent"):
            self.added[id, field] += getattr(budget, field) or 0
        self.added[id, "max_depth"] += budget.max_depth or 0

    def model_called(self, id, cost):
        """No call costs more than it reserves, so only one that flies alone may pass a cap."""
        for owner in lineage(id):
            left = self.cap(owner, "max_tokens") - self.billed[owner]
            flying = [(other, price) for other, price in self.in_flight if under(other, owner)]
            self.require(left > 0, "a model call began under a spent token cap", id, owner)
            fits = not flying or cost + sum(price for _, price in flying) <= left
            if self.setting.in_dollars and not self.setting.remote:  # an agent's first call has no known price
                prices = [cost, *(price for _, price in flying)]
                fits = sum(prices) - max(prices) <= left
            self.require(fits, "model calls in flight can pass a token cap together", id, owner)
            depth = owner.count("/") + 1
            children = {lineage(other)[depth] for other, _ in [*flying, (id, cost)] if other != owner}
            running = [child for child in children if name_of(child) != "map" and not self._hosts(child)]
            self.require(len(running) <= self.cap(owner, "max_concurrent"), "maxConcurrent was passed", id)
        if self.setting.allowance:
            left, flying = self.setting.allowance - self.drawn, sum(price for _, price in self.in_flight)
            dearest = max([cost, *(price for _, price in self.in_flight)])
            self.require(left > 0 and flying + cost - dearest <= left, "an allowance can be passed twice", id)
        self.in_flight.append((id, cost))
        self.peak = max(self.peak, len(self.in_flight))
        self.require(len(self.in_flight) <= self.setting.slots, "more model calls than max_concurrent_turns", id)

    def _hosts(self, owner):
        """Whether the host has spawned under it, so that it may be idle while its subtree works."""
        return any(id != owner and under(id, owner) for id in self.given)

    def bill(self, id, cost):
        self.own[id] += cost
        self.drawn += cost
        self.billed.update(dict.fromkeys(lineage(id), cost))

    def replied(self, id, wake, tries):
        self.replies[id, wake] += 1
        owners = [owner for owner in lineage(id) if owner == id or name_of(owner) in ("root", "map")]
        most = min(self.cap(owner, "max_turns") - self.added[owner, "max_turns"] for owner in owners)
        most += sum(self.added[owner, "max_turns"] for owner in lineage(id))
        self.require(self.replies[id, wake] <= most * tries, "maxTurns was passed", id)

    def tool_called(self, id, number):
        for owner in lineage(id):
            self.calls.setdefault(owner, set()).add(number)
            self.require(len(self.calls[owner]) <= self.cap(owner, "max_tool_calls"), "maxToolCalls was passed", owner)

    def spawned(self, id):
        *above, parent, _ = lineage(id)
        self.require(int(id.rpartition(".")[2]) <= self.cap(parent, "max_children"), "maxChildren was passed", id)
        for owner in [*above, parent]:
            levels = sum(name_of(step) not in ("root", "map") for step in lineage(id) if under(step, owner))
            self.require(levels <= self.cap(owner, "max_depth"), "maxDepth was passed", id, owner)

    def work(self, id, change):
        self.count_time()
        self.busy.update(dict.fromkeys(lineage(id), change))

    def count_time(self):
        """Time with a model call or a tool under way is the least that a wall clock must count."""
        passed, self._counted_to = trio.current_time() - self._counted_to, trio.current_time()
        if passed:
            self.most_seconds.update({owner: passed for id in self.running for owner in lineage(id)})
        if passed and not self.negotiating:
            for owner in +self.busy:
                self.seconds[owner] += passed
                in_time = self.seconds[owner] * 1000 <= self.cap(owner, "max_wall_ms") + 0.01
                self.require(in_time, "maxWallMs was passed", owner, self.seconds[owner])

    def turn_runs(self, id, state):
        self.count_time()
        inline = state == "suspended" and self.setting.answerer  # its other calls may go on
        self.running.add(id) if state == "running" or inline else self.running.discard(id)

    def stopped(self, id, limit):
        """A limit stop has a cause."""
        self.count_time()
        field, most = {
            "maxTokens": ("max_tokens", lambda owner: self.billed[owner] + self.estimated[owner]),
            "maxCost": (self.setting.remote and "max_tokens", lambda owner: self.billed[owner] + self.estimated[owner]),
            "maxToolCalls": ("max_tool_calls", lambda owner: self.asked_for[owner] - 1),
            "maxWallMs": ("max_wall_ms", lambda owner: self.most_seconds[owner] * 1000 + 0.01),
        }.get(limit, (None, None))
        if field and self.complete and lineage(id)[1] in self.given:
            spent = any(most(owner) >= self.cap(owner, field) - self.added[owner, field] for owner in lineage(id))
            self.require(spent, f"a turn was stopped for {limit} too early", id)

    def compare(self, view):
        ours = self.billed[view.id], self.own[view.id]
        self.require((view.tokens, view.own_tokens) == ours, "the ledger differs from the bills", view, ours)
        self.require(view.cost_usd in (None, view.tokens * TOKEN_PRICE), "the cost differs from the bills", view)

    def compare_allowances(self, allowances):
        """At rest. They also hold estimates, for calls that were cut."""
        for each in allowances:
            self.require(each.tokens >= self.drawn <= each.cost_usd / TOKEN_PRICE, "an allowance missed a bill", each)
            self.require(not each._books.current().held, "an allowance kept a reservation", each)

    def after_crash(self, views):
        """Spend that was not yet durable may be gone, and no other."""
        self.seconds.clear()
        for view in views:
            kept = self.saved[view.id] <= view.tokens <= self.billed[view.id]
            self.require(kept, "a restart lost spend that was durable, or made some up", view)
            self.billed[view.id], self.own[view.id] = view.tokens, view.own_tokens
            self.estimated[view.id] = view.estimated_tokens  # with the calls that were in flight
        self.replies.clear()
        self.given = {view.id: self.given[view.id] for view in views if view.id in self.given}
