"""What can be a workflow, and what `flow.call` can be given."""

from __future__ import annotations

import dataclasses
import math
import random
import time
from datetime import UTC, datetime
from decimal import Decimal

import pydantic
import pytest
from support.workflow_kit import DyingStore, Model, writer

from toolnexus import Answer
from toolnexus.agents import Flow, workflow


async def after_a_replay(job, *given):
    options = {"store": DyingStore(), "run_id": "r"}
    asked = await job.run(*given, **options)
    assert asked.status == "pending", asked.text
    return (await job.resume(Answer(asked.pending.id, True), **options)).output


class Letter(pydantic.BaseModel):
    sent: datetime
    postage: Decimal
    pages: int = pydantic.Field(alias="Pages")
    scan: bytes


async def test_a_pydantic_model_comes_through_unchanged():
    def echo(letters: list[Letter]) -> Letter:
        return letters[0]

    @workflow
    async def job(flow: Flow, letter: Letter) -> Letter:
        letter = await flow.call(echo, [letter])
        await flow.ask("Well?")
        return letter

    letter = Letter(sent=datetime.now(UTC), postage="1.10", Pages=3, scan="é".encode())
    assert await after_a_replay(job, letter) == letter


async def test_a_method_is_a_workflow_of_its_instance():
    @dataclasses.dataclass
    class Shop:
        fee: int

        def add_fee(self, price: int) -> int:
            return price + self.fee

        @workflow
        async def sell(self, flow: Flow, price: int) -> int:
            return await flow.call(self.add_fee, price)

    one, other = Shop(1), Shop(2)
    assert one.sell is one.sell
    assert [(await shop.sell.run(10)).output for shop in (one, other)] == [11, 12]


async def test_a_call_takes_built_ins_and_unnamed_arguments():
    seen = []

    async def total(*amounts: Decimal, fee=0) -> Decimal:
        return sum(amounts) + fee

    @workflow
    async def job(flow: Flow) -> None:
        drawn = await flow.call(time.time), await flow.call(random.random)
        seen.append((drawn, await flow.call(total, Decimal("0.1"), Decimal("0.2"), fee=1)))
        await flow.ask("Well?")

    await after_a_replay(job)
    assert seen == [(seen[0][0], Decimal("1.3"))] * 2


async def test_nan_in_an_argument_reaches_the_function():
    def gaps(row: dict, other) -> int:
        return math.isnan(row["price"]) + math.isinf(other)

    @workflow
    async def job(flow: Flow) -> int:
        return await flow.call(gaps, {"price": math.nan}, -math.inf)

    assert (await job.run()).output == 2


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [(lambda flow: flow.call(writer, "x"), "use flow.run"), (lambda flow: flow.run(writer, "x"), "its text or output")],
)
async def test_a_usual_mistake_is_told_its_remedy(mistake, advice):
    @workflow
    async def job(flow):
        return await mistake(flow)

    assert advice in (await job.run(in_process=Model())).text
