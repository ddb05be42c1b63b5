"""The fifth promise: through random submits, timers, cancels, kills and deploys, accepted mail ends once and in order.

`TOOLNEXUS_TEST_SEEDS=500` tries more seeds.
"""

import collections
import os
import random
from datetime import timedelta

import pytest
import trio
from support.cast import member, yes
from support.mailbox_kit import outcome
from support.shop import said

from toolnexus import define_tool
from toolnexus._conversations._mailbox import _delivery
from toolnexus.agents import open_conversations
from toolnexus.stores import SqliteStore, StoreError
from toolnexus.testing import tool_call

KEYS = "abc"
WEIGHTS = {"submit": 8, "timer": 3, "repeat": 2, "cancel": 2, "approve": 3, "kill": 2, "deploy": 1}


class MortalStore(SqliteStore):
    """Once its process counts as killed, it writes nothing."""

    is_dead = False

    async def _retrying(self, verb, *rest):
        if self.is_dead and verb == "write to":
            raise StoreError("killed")
        return await super()._retrying(verb, *rest)


class World:
    def __init__(self, seed, path):
        self.random, self.path = random.Random(seed), path
        self.accepted = {}  # the key, by id. A message's id is also its text
        self.in_order = collections.defaultdict(list)  # by key, the messages that were due at once
        self.cancelled, self.approved = set(), {}
        self.delivered, self.paid = collections.defaultdict(list), []
        self.replicas = {}

        @define_tool(approval=True)
        async def pay(id: str) -> str:
            self.paid.append(id)
            await self.dawdle()
            return "paid"

        self.clerk = member("clerk", pay)

    async def dawdle(self):
        await trio.sleep(self.random.choice([0, 0, 0.002, 0.02]))

    async def model(self, request):
        await self.dawdle()
        last = request["messages"][-1]
        if last["role"] == "user" and last["content"].startswith("pay"):
            return {"tool_calls": [tool_call("pay", id=last["content"].split()[0])]}
        return {"content": f"re: {last['content']}"}

    async def on_result(self, key, id, result):
        await self.dawdle()
        if self.random.random() < 0.1:
            raise OSError("no network")
        self.delivered[id].append(result)

    async def replica(self, name, task_status):
        store, stop, gone = MortalStore(self.path), trio.Event(), trio.Event()
        options = {"store": store, "on_result": self.on_result, "shutdown_ms": self.random.choice([0, 10])}
        with trio.CancelScope() as scope:
            async with open_conversations(self.clerk, in_process=self.model, **options) as chats:
                self.replicas[name] = chats, store, scope, stop, gone
                task_status.started()
                await stop.wait()
        gone.set()

    async def step(self, nursery, number):
        name, key = self.random.choice("12"), self.random.choice(KEYS)
        chats, store, scope, stop, gone = self.replicas[name]
        [action] = self.random.choices(list(WEIGHTS), list(WEIGHTS.values()))
        id = f"{self.random.choice(['say', 'say', 'pay'])}-{number}"
        if action == "submit":
            self.accepted[await chats.submit(key, id, message_id=id)] = key
            self.in_order[key].append(id)
        elif action == "timer":
            at = timedelta(seconds=self.random.uniform(0, 0.1))
            self.accepted[await chats.submit(key, id, message_id=id, at=at)] = key
        elif action == "repeat" and self.in_order[key]:
            id = self.random.choice(self.in_order[key])
            await chats.submit(key, id, message_id=id)
        elif action == "cancel" and self.accepted:
            id = self.random.choice(list(self.accepted)[-4:])
            if await chats.cancel(self.accepted[id], id):
                self.cancelled.add(id)
        elif action == "approve":
            for waiting in await chats.pending():
                if (id := waiting.request.args["id"]) not in self.approved:
                    self.approved[id] = await chats.submit(waiting.run_id, yes(waiting.request))
        elif action in ("kill", "deploy"):
            store.is_dead = action == "kill"
            scope.cancel() if store.is_dead else stop.set()
            await gone.wait()
            await nursery.start(self.replica, name)
        await self.dawdle()

    def is_all_delivered(self):
        """An answer that reaches its turn before that has parked has no turn of its own."""
        has_gone_on = {id for id, results in self.delivered.items() if any(r.status != "pending" for r in results)}
        answers = {answer for id, answer in self.approved.items() if id not in has_gone_on}
        return (self.accepted.keys() - self.cancelled) | answers <= self.delivered.keys()

    async def check(self, chats):
        results = {id: await outcome(chats, key, id) for id, key in self.accepted.items()}
        answers = {id: await outcome(chats, self.accepted[id], answer) for id, answer in self.approved.items()}
        with trio.fail_after(20):
            while not self.is_all_delivered():  # noqa: ASYNC110
                await trio.sleep(0.01)
        for id, result in results.items():
            if id in self.cancelled:
                assert result.status == "interrupted", id
            elif id.startswith("say"):
                assert result.status == "done" and f"re: {id}" in result.text, id
                assert {each.text for each in self.delivered[id]} == {result.text}
        assert len(self.paid) == len(set(self.paid)) and set(self.paid) <= self.approved.keys()
        for id, result in answers.items():
            history = str(await chats.history(self.accepted[id]))
            was_withdrawn = any(self.accepted[each] == self.accepted[id] for each in self.cancelled)
            assert id in self.paid or "outcome unknown" in history or was_withdrawn, (id, result)
        for key in KEYS:
            heard = [text.split()[0] for text in said(await chats.history(key)) if text.startswith(("say", "pay"))]
            assert len(heard) == len(set(heard))
            assert {id for id in self.accepted if self.accepted[id] == key} - self.cancelled <= set(heard)
            assert [id for id in heard if id in self.in_order[key]] == [id for id in self.in_order[key] if id in heard]
        assert await chats.scheduled() == []


@pytest.mark.parametrize("seed", range(int(os.environ.get("TOOLNEXUS_TEST_SEEDS", 3))))
async def test_every_accepted_message_ends_once_and_in_order(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(_delivery, "LEASE", 0.15)
    world = World(seed, tmp_path / "runs.db")
    async with trio.open_nursery() as nursery:
        for name in "12":
            await nursery.start(world.replica, name)
        for number in range(60):
            await world.step(nursery, number)
        await world.check(world.replicas["1"][0])
        nursery.cancel_scope.cancel()
