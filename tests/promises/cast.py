"""Three agents, with a model, tools and hooks that dawdle, fail and use the verbs as the dice say."""

import contextlib
import copy
import json
import re
from contextvars import ContextVar
from types import MappingProxyType
from typing import TypedDict

import trio
from promises.accounts import lineage, name_of
from promises.oracle import Planned, current_wake
from promises.setting import TOKEN_PRICE
from promises.stepper import wall_clock

from toolnexus import Answer, ToolContext, define_tool, pending
from toolnexus.agents import Allowance, Budget, Completion, Verdict, agent

PLAIN = ["work", "work", "again", "pay", "pay", "guarded", "ask", "barred", "missing"]
CALLS = {
    "boss": [*PLAIN, "task", "task", "task", "task", "task", "leaf", "relay", "relay", "errand"],
    "worker": [*PLAIN, "task", "task", "task", "relay"],
    "leaf": PLAIN,
}
BACKGROUND = ["start_task"] * 6 + ["wait_tasks", "wait_tasks", "message_task", "message_task", "stop_task"]
MORE = Budget(max_tokens=1100, max_tool_calls=2, max_wall_ms=300, max_turns=1)

_speaker = ContextVar("speaker")  # `before_llm` tells the model whose request comes next


class Finding(TypedDict):
    number: int


class Overloaded(Planned):
    status = 503
    headers = MappingProxyType({"retry-after": "1"})  # a stated wait has no jitter, so the run stays repeatable


class Cast:
    def __init__(self, setting, oracle, dice, meddle):
        self.setting, self.oracle, self.dice, self.meddle = setting, oracle, dice, meddle
        self.calm = False  # nothing fails or meddles
        self.lingering = False  # every model call takes time, so that calls overlap
        self.eagerness = 0.65  # the chance that a reply calls tools
        self.restored = set()  # handles whose turns may have lost their wakers' contextvars
        self.spawned = set()  # by the host
        self.on_busy = None  # Ctrl-C is pressed in the next piece of the host's code, which then calls this
        self.has_own_deps = False  # the host gives deps to handles, and not only to the runtime
        self.on_request = lambda id, messages: None
        self.speaking, self.makers = {}, {}  # the agent of each handle's latest request, and of each call by number
        self.on_ending = lambda id: None  # a turn has ended or parked, and its result is not yet out
        caps = setting.priced(Budget(max_tokens=setting.allowance))
        shared = {"max_tokens": caps.max_tokens, "max_cost_usd": caps.max_cost_usd}
        self.allowances = [Allowance("tenant", **shared)] if setting.allowance else []
        plain = [self._tool(name) for name in ("work", "guarded", "barred")]
        plain += [self._tool("again", idempotent=True), self._tool("pay", approval=True), define_tool(self.ask)]
        leaf = self._agent("leaf", plain)
        self._leaf = leaf.as_tool()
        relay = define_tool(self.relay, idempotent=True)
        worker = self._agent("worker", [*plain, relay], [leaf])
        errand = define_tool(self.errand, timeout_ms=700)
        self.boss = self._agent("boss", [*plain, relay, errand, self._leaf], [worker, leaf])

    def add_a_deputy(self):
        """The boss's double, to whom it can hand off, and who can hand back."""
        deputy = copy.copy(self.boss)
        deputy.name, deputy.budget, self.boss.handoffs = "deputy", None, [deputy]

    def options(self):
        setting = self.setting
        options = {
            "hooks": {"before_llm": self.before_llm},
            "guardrails": [self.guardrail],
            "wait_for": self.wait_for if setting.answerer == "runtime" else None,
            "on_budget": self.on_budget if setting.on_budget else None,
            "on_metric": self.on_metric if setting.lifecycle else None,
            "max_concurrent_turns": setting.slots,
            "keep_closed": setting.keep_closed,
            "shutdown_ms": setting.shutdown_ms,
            "inbox_cap": 4,
            "deps": "the runtime's",
            "allowances": self.allowances,
        }
        if setting.tool_hooks:
            options["hooks"] |= {"after_llm": self.hook, "before_tool": self.before_tool, "after_tool": self.hook}
        if not setting.remote:
            return options | {"in_process": self.generate}
        llm = {"base_url": "http://127.0.0.1/v1", "style": "openai", "model": "m", "max_output_tokens": 1000}
        price = dict.fromkeys(["input", "output"], TOKEN_PRICE * 1_000_000)
        return options | {"llm": llm | {"retries": 1, "price": price}, "transport": self}

    def _agent(self, name, tools, team=None):
        lifecycle = {"on_spawn": self.on_spawn, "on_close": self.on_close} if self.setting.lifecycle else {}
        return agent(
            name,
            does=name,
            uses={"tools": tools},
            team=team,
            budget=self.setting.priced(self.setting.budgets[name]),
            background=self.setting.background and bool(team),
            wait_for=self.wait_for if self.setting.answerer == name else None,
            completion=Completion(self.verify, 2) if lifecycle and name == "worker" else None,
            output=Finding if self.setting.typed and name == "leaf" else None,
            **lifecycle,
        )

    def chance(self, odds):
        return not self.calm and self.dice.random() < odds

    async def act(self, id, what, weight=1.0):
        """What every piece of the host's code does: take its time, perhaps use a verb, perhaps fail."""
        with self.oracle.running(id, what):
            self.oracle.require(not trio.lowlevel.currently_ki_protected(), "Ctrl-C cannot stop busy code", id, what)
            if pressed := self.on_busy:
                self.on_busy = None
                pressed()
                raise KeyboardInterrupt
            if self.chance(self.setting.meddling * weight):
                await self.meddle(id, what)
            if self.chance(self.setting.sleeping * weight):
                await trio.sleep(self.dice.choice([0.1, 0.1, 0.25, 1, 100]))
            for _ in range(self.dice.choice([0, 0, 0, 1, 2, 5])):
                await trio.lowlevel.checkpoint()
            if self.chance(self.setting.faults * weight):
                self.oracle.note("failure", id, what)
                raise Planned

    @contextlib.contextmanager
    def working(self, id, what):
        self.oracle.may_start(id, self.wake_of(id), what)
        self.oracle.accounts.work(id, +1)
        try:
            yield
        finally:
            self.oracle.accounts.work(id, -1)

    def wake_of(self, id):
        return current_wake.get() if self.restored.isdisjoint(lineage(id)) else None

    def own_deps(self, name):
        """What the host gives to an agent that it spawns or runs."""
        return f"a {name}'s" if self.has_own_deps and name != "leaf" else None

    def deps_of(self, id):
        hosted = [above for above in lineage(id)[1:] if above in self.spawned or above.count("/") == 1]
        own = [self.own_deps(name_of(above)) for above in hosted if name_of(above) != "map"]
        return next(filter(None, reversed(own)), "the runtime's")

    # The model.

    async def generate(self, request):
        id, oracle, accounts = _speaker.get(), self.oracle, self.oracle.accounts
        cost, wake = self.dice.choice([100, 600, 1000]), self.wake_of(id)
        cost = min(cost, 49 + (request.get("max_output_tokens") or cost))  # a reply that fills its limit is a cut one
        oracle.note("model", id)
        oracle.request(id, request["messages"])
        self.on_request(id, request["messages"])
        oracle.require(id in oracle.greeted or not self.setting.lifecycle, "a model call came before on_spawn", id)
        if self.restored.isdisjoint(lineage(id)):
            waker = max((above for above in lineage(id) if above in self.spawned), key=len, default=None)
            oracle.require(wake and wake.id == waker, "a turn lacks its waker's contextvars", id)
        if wake and not wake.id:
            accounts.given.setdefault(lineage(id)[1], wake.budget)
        if delegated := re.match(r"job(\d+)", request["messages"][0]["content"]):
            oracle.delegated(id, int(delegated[1]))
        accounts.model_called(id, cost)
        try:
            with self.working(id, "a model call"):
                await self.act(id, "model")
                if self.lingering:
                    await trio.sleep(0.1)
        finally:
            accounts.in_flight.remove((id, cost))

        reply = {"content": f"reply{next(oracle.numbers)}"}
        if self.dice.random() < self.eagerness:
            reply["tool_calls"] = [self._call(id, request["messages"]) for _ in range(self.dice.choice([1, 1, 2, 3]))]
            accounts.asked_for.update(dict.fromkeys(lineage(id), len(reply["tool_calls"])))
        elif self.setting.typed and name_of(id) == "leaf" and not self.chance(0.2):
            found = {"number": "none" if self.chance(0.2) else next(oracle.numbers)}
            reply["tool_calls"] = [{"id": "", "function": {"name": "final_result", "arguments": json.dumps(found)}}]
        must_tell_cost = self.setting.in_dollars and not self.setting.remote
        if must_tell_cost or not self.chance(self.setting.faults):
            reply["usage"] = {"prompt_tokens": 50, "completion_tokens": cost - 50, "total_tokens": cost}
            reply["usage"] |= {} if self.setting.remote else {"cost": cost * TOKEN_PRICE}
            accounts.bill(id, cost)
        if wake and not (self.setting.background and id not in self.spawned):  # a task may be woken again
            accounts.replied(id, wake, wake.tries)
        oracle.replies.setdefault(id, set()).add(reply["content"])
        oracle.note("reply", id, cost, *(call["function"] for call in reply.get("tool_calls", ())))
        return reply

    def _call(self, id, messages):
        names = CALLS[name_of(id)] + (BACKGROUND if self.setting.background and name_of(id) != "leaf" else [])
        names += ["handoff"] * 5 if self.boss.handoffs and name_of(id) == "boss" else []
        name, number = self.dice.choice(names), next(self.oracle.numbers)
        self.makers[number] = self.speaking[id]
        arguments = {"prompt": f"job{number}"} if name in ("task", "start_task", "leaf") else {"n": number}
        if name in ("wait_tasks", "message_task", "stop_task"):
            ids = [json.loads(each["content"])["id"] for each in messages if each["content"].startswith('{"id"')]
            arguments = self._about_tasks(name, self.dice.choice(ids[-3:] or ["nobody.1"]))
        if name == "handoff":
            arguments = {"agent": "boss" if self.speaking[id] == "deputy" else "deputy"}
        if name == "start_task":
            self.oracle.in_background.add(number)
        if name in ("task", "start_task"):
            arguments["agent"] = self.dice.choice(["worker", "worker", "leaf"]) if name_of(id) == "boss" else "leaf"
        text = "{" if self.chance(self.setting.faults) else json.dumps(arguments)
        return {"id": self.dice.choice(["", "same", f"c{number}"]), "function": {"name": name, "arguments": text}}

    def _about_tasks(self, name, id):
        if name != "wait_tasks":
            return {"id": id} | ({"text": "more"} if name == "message_task" else {})
        pick = self.dice.choice
        return {"ids": pick([None, [id]]), "until": pick(["all", "any"]), "timeout_ms": pick([None, None, 0, 200])}

    async def post(self, url, headers, payload, timeout):
        try:
            reply = await self.generate(payload)
        except Planned:
            raise Overloaded from None
        usage, cut = reply.pop("usage", None), self.chance(self.setting.faults)
        choice = {"message": {"role": "assistant", **reply}, "finish_reason": "length" if cut else "stop"}
        return {"choices": [choice], "usage": usage}

    # The tools.

    def _tool(self, name, **options):
        async def run(n: int, ctx: ToolContext, stamp: int = 0):
            return await self._run(name, n, ctx, stamp)

        return define_tool(run, name=name, **options)

    async def _run(self, name, number, ctx, stamp=0):
        self.oracle.tool_runs(ctx, name, {"n": number, "stamp": stamp})
        self.oracle.require(
            ctx.deps == self.deps_of(ctx.handle_id), "a tool got the wrong deps", ctx.handle_id, ctx.deps
        )
        self.oracle.require(ctx.agent == self.makers[number], "a call did not stay with its agent", ctx.agent, number)
        self.oracle.seen["call of an earlier agent"] += ctx.agent != self.speaking[ctx.handle_id]
        gated = name in ("pay", "guarded")
        self.oracle.require(bool(ctx.approval) == gated, "a tool does not see its approval", ctx.handle_id, name)
        with self.working(ctx.handle_id, "a tool"):
            await self.act(ctx.handle_id, name)
        return f"ran {number}"

    async def ask(self, n: int, ctx: ToolContext):
        return await self._run("ask", n, ctx) if ctx.answer else pending(kind="input")

    async def relay(self, n: int, ctx: ToolContext):
        return await self._delegate("relay", n, ctx)

    async def errand(self, n: int, ctx: ToolContext):
        return await self._delegate("errand", n, ctx)

    async def _delegate(self, name, number, ctx):
        output = await self._run(name, number, ctx)
        with self.oracle.running(ctx.handle_id, name):
            async with trio.open_nursery() as nursery:
                for part in range(1 + number % 2):
                    nursery.start_soon(self._leaf.execute, {"prompt": f"part{number}x{part}"}, ctx)
        await self.act(ctx.handle_id, name)
        return output

    # The hooks and other callbacks.

    async def before_llm(self, event):
        _speaker.set(event["handle_id"])
        self.speaking[event["handle_id"]] = event["agent"]
        self.oracle.steered(event["handle_id"], event["messages"])
        try:
            await self.hook(event)
        except Exception:
            self.oracle.hook_refused(event["handle_id"], event["messages"])
            raise

    async def before_tool(self, event):
        await self.hook(event)
        if event["name"] in ("pay", "guarded"):  # different each time, so a second look would change what runs
            return {"args": event["args"] | {"stamp": next(self.oracle.numbers)}}

    async def hook(self, event):
        await self.act(event["handle_id"], "hook", 0.25)

    async def guardrail(self, event):
        await self.act(event["handle_id"], "guardrail", 0.25)
        if event["name"] != "guarded":
            return "never" if event["name"] == "barred" else None
        expires_at = self.setting.expiry and wall_clock() + self.setting.expiry
        self.oracle.expires.setdefault(event["args"]["n"], expires_at)
        return pending(expires_at=expires_at)

    async def verify(self, attempt):
        await trio.lowlevel.checkpoint()
        return Verdict(not self.chance(0.4), "try again")

    async def on_metric(self, metric):
        if metric["event"] == "run" and self.chance(0.5 if metric["status"] == "pending" else self.setting.meddling):
            self.on_ending(metric["handle_id"])
        await self.act(metric["handle_id"], "on_metric", 0.25)

    async def wait_for(self, request):
        id = "/".join(request.path)
        self.oracle.note("inline request", id, request.args)
        self.oracle.approved.pop(request.args["n"], None)
        await self.act(id, "wait_for")
        return self.decide(request, self.dice.random() < 0.7)

    def decide(self, request, ok):
        in_time = not request.expires_at or wall_clock() <= request.expires_at
        self.oracle.approved[request.args["n"]] = ok and in_time and {"stamp": 0} | request.args
        request.args["n"] = -1  # what runs must be the runtime's own copy
        return Answer(request.id, ok)

    async def on_budget(self, event):
        accounts = self.oracle.accounts
        self.oracle.note("on_budget", event)
        accounts.count_time()
        accounts.negotiating += 1
        try:
            await self.act(event["handle_id"], "on_budget")
        finally:
            accounts.count_time()
            accounts.negotiating -= 1
        if self.dice.random() < 0.8:
            self.oracle.note("more budget", event["handle_id"])
            accounts.extend(event["handle_id"], MORE)
            return self.setting.priced(MORE)

    async def on_spawn(self, handle):
        try:
            await self.act(handle.id, "on_spawn", 0.5)
        finally:
            self.oracle.greeted.add(handle.id)

    async def on_close(self, handle, reason):
        self.oracle.note("on_close", handle.id, reason)
        self.oracle.farewells[handle.id] += 1
        self.oracle.require(self.oracle.farewells[handle.id] == 1, "on_close ran twice", handle.id)
        await self.act(handle.id, "on_close", 0.5)
