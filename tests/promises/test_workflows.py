"""Random workflows, cut at every write, end as an uncut run does, and do no step twice.

A program is a tree of steps, branches, races, maps and caught failures. Each step's input is a digest of the results
before it, so a replay that goes wrong anywhere changes all that follows. TOOLNEXUS_SEEDS=first-last runs others.
"""

import contextlib
import os
import random
import zlib
from collections import Counter
from datetime import timedelta

import pytest
import trio
from support.workflow_kit import DyingStore

from toolnexus import Answer, define_tool
from toolnexus.agents import StepFailed, agent, workflow
from toolnexus.stores import StoreError

FIRST, LAST = map(int, os.environ.get("TOOLNEXUS_SEEDS", "0-11").split("-"))
LEAVES = ("run", "call", "approved", "ask", "caught", "sleep")
GROUPS = ("sequence", "together", "race", "map", "nested", "started")


def program(rng, depth=3):
    if not depth or (depth < 3 and rng.random() < 0.3):
        return rng.choice(LEAVES), rng.randrange(3)
    return rng.choice(GROUPS), [program(rng, depth - 1) for _ in range(rng.randint(2, 3))]


class World:
    def __init__(self):
        self.store, self.begun, self.cut = DyingStore(), Counter(), Counter()
        self.worker = agent("worker", does="Works.")
        self.tools = {"call": define_tool(self.act), "approved": define_tool(self.act, name="gated", approval=True)}

    async def act(self, what: str, seconds: int = 0) -> str:
        """Does something."""
        self.begun[what] += 1
        await trio.sleep(seconds)
        if what.startswith("caught"):
            raise ValueError(what)
        return what

    async def model(self, request):
        seconds, what = request["messages"][0]["content"].split()
        return {"content": await self.act(what, int(seconds))}

    async def evaluate(self, flow, node, path, before):
        kind, parts = node
        what = f"{kind}{path}:{zlib.crc32(before.encode())}"
        match kind:
            case "run":
                return (await flow.run(self.worker, f"{parts} {what}")).text
            case "call" | "approved":
                return await flow.call(self.tools[kind], what, parts)
            case "ask":
                return (await flow.ask(what)).data
            case "sleep":
                await flow.sleep(timedelta(seconds=parts))
                return what
            case "caught":
                with contextlib.suppress(StepFailed):
                    await flow.call(self.tools["call"], what, parts)
                return what
            case "sequence":
                for at, part in enumerate(parts):
                    before = await self.evaluate(flow, part, f"{path}.{at}", before)
                return before
            case "nested":

                async def inner(flow, before: str) -> str:
                    return await self.evaluate(flow, ("sequence", parts), path, before)

                return (await flow.run(workflow(inner), f"{what} {before}")).text
            case "started":  # the parent waits for its task in neither an event nor a nursery's end

                async def serve(task_status):
                    task_status.started(await self.evaluate(flow, ("sequence", parts), path, before))

                async with trio.open_nursery() as nursery:
                    return await nursery.start(serve)
            case "map":
                each = list(enumerate(parts))
                found = await flow.map(
                    lambda flow, it: self.evaluate(flow, it[1], f"{path}.{it[0]}", before), each, concurrency=2
                )
                return " ".join(found)
        found = {}

        async def branch(at, part):
            if kind == "race" and at:  # the winner must be the same wherever the cut is
                await self.evaluate(flow, part, f"loser{path}.{at}", before)
                await trio.sleep_forever()
            found[at] = await self.evaluate(flow, part, f"{path}.{at}", before)
            if kind == "race":
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for at, part in enumerate(parts):
                nursery.start_soon(branch, at, part)
        return " ".join(found[at] for at in sorted(found))

    async def finish(self, node):
        """Run the program to its end, through whatever kill the store has been told of."""

        @workflow
        async def job(flow) -> str:
            return await self.evaluate(flow, node, "", "")

        options, answers, kills = {"store": self.store, "run_id": "r", "in_process": self.model}, [], 0
        while True:
            try:
                result = await (job.resume(*answers, **options) if answers else job.run(**options))
            except StoreError:
                result = None
            if result is None or isinstance(result.error, StoreError):
                self.store.restart()
                answers, kills = [], kills + 1
                assert kills == 1
                self.cut = self.unrecorded()
            elif result.status == "pending":
                request = result.requests[-1]
                assert request.kind != "unknown_outcome" or kills
                answers = [Answer(request.id, True, request.prompt)]
            else:
                assert result.status == "done", result.text
                return result.output

    def unrecorded(self):
        """What had begun at the kill, and has no reply or result in the store."""
        ends = b" ".join(line for line in self.store.runs["r"] if b'"replied"' in line or b'"finished"' in line)
        return Counter(what for what in self.begun if f'{what}"'.encode() not in ends)


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
async def test_a_random_workflow_cut_at_any_write_ends_like_an_uncut_one(seed, autojump_clock):
    node = program(random.Random(seed))
    expected = await (uncut := World()).finish(node)
    assert set(uncut.begun.values()) <= {1}
    for writes in range(uncut.store.writes):
        world = World()
        world.store.writes_left = writes
        assert await world.finish(node) == expected, writes
        assert {what for what in world.begun if "loser" not in what} == {w for w in uncut.begun if "loser" not in w}
        assert not world.begun - Counter(set(world.begun)) - world.cut, writes
