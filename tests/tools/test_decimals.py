"""A `Decimal` gets the digits that the model wrote, though it wrote them as a JSON number."""

import json
from dataclasses import dataclass
from decimal import Decimal

import pydantic
import pytest

from toolnexus import Answer, define_tool
from toolnexus.agents import agent
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, open_endpoint

LONG = "12345678901234567.89"


@dataclass
class Line:
    price: Decimal
    weight: float = 0


class Invoice(pydantic.BaseModel):
    total: Decimal


def calling(name, arguments):
    return ScriptedModel([{"tool_calls": [{"name": name, "arguments": arguments}]}, "Done."])


def payer(hint, paid, **options):
    def pay(amount: hint, note: str = "") -> str:
        paid.append(amount)
        return "paid"

    return agent("a", does="pays", uses={"tools": [define_tool(pay, **options)]})


@pytest.mark.parametrize("digits", ["19.90", LONG, "0.1234567890123456789", "1.5E+3", "0.1"])
@pytest.mark.parametrize(
    ("hint", "shape", "find"),
    [
        (Decimal | None, "%s", lambda value: value),
        (list[Line], '[{"price": %s, "weight": 1.50}]', lambda value: value[0].price),
        (list[Decimal], '"[%s]"', lambda value: value[0]),
        (Invoice, '{"total": %s}', lambda value: value.total),
    ],
)
async def test_an_argument_keeps_its_digits(hint, shape, find, digits):
    paid = []
    await payer(hint, paid).run("Go.", in_process=calling("pay", f'{{"amount": {shape % digits}}}'))
    assert str(find(paid[0])) == digits


@pytest.mark.parametrize("hint", [float, float | str, object])
async def test_any_other_number_stays_a_float(hint):
    paid = []
    await payer(hint, paid).run("Go.", in_process=calling("pay", '{"amount": 19.90}'))
    assert paid == [19.9]


async def test_the_digits_come_over_the_wire_and_through_a_stored_approval(tmp_path):
    paid = []
    async with open_endpoint(calling("pay", json.dumps(f'{{"amount": {LONG}}}'))) as endpoint:
        llm = {"model": "test", "base_url": endpoint.base_url}
        options = {"llm": llm, "store": SqliteStore(tmp_path / "s.db"), "run_id": "r"}
        request = (await payer(Decimal, paid, approval=True).run("Go.", **options)).pending
        await payer(Decimal, paid, approval=True).resume(Answer(request.id, True), **options)
    assert request.args["amount"] == LONG and paid == [Decimal(LONG)]


@pytest.mark.parametrize(("changes", "expected"), [({"note": "seen"}, LONG), ({"amount": 2.5}, "2.5")])
async def test_a_hook_changes_only_the_number_that_it_replaces(changes, expected):
    paid, hooks = [], {"before_tool": lambda event: {"args": event["args"] | changes}}
    await payer(Decimal, paid).run("Go.", in_process=calling("pay", f'{{"amount": {LONG}}}'), hooks=hooks)
    assert str(paid[0]) == expected


@pytest.mark.parametrize(("output", "field"), [(Decimal, "value"), (Line, "price")])
async def test_a_typed_answer_keeps_its_digits(output, field):
    model = calling("final_result", f'{{"{field}": {LONG}}}')
    result = await agent("a", does="adds", output=output).run("Go.", in_process=model)
    assert getattr(result.output, field, result.output) == Decimal(LONG)
