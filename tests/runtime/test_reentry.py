"""A call that waited for an answer is entered again, perhaps by newer code. What runs is what was approved."""

import pytest
import trio
from support.cast import member, results, runtime, task, till

from toolnexus import Answer, ConfigError, ToolContext, define_tool
from toolnexus.agents import HandleStateError
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, tool_call


@pytest.fixture
def stored(tmp_path):
    return {"store": SqliteStore(tmp_path / "runs.db"), "run_id": "r"}


class Refunds:
    """An idempotent tool that gives a clerk the first of the open orders, and then marks that order as refunded."""

    def __init__(self):
        self.orders, self.marked = [1, 2], []
        pay, self.paid = till(approval=True)
        clerk = member("clerk", pay).as_tool()

        @define_tool(idempotent=True)
        async def refund_next(ctx: ToolContext) -> str:
            if not self.orders:
                return "nothing to do"
            order = self.orders[0]
            await clerk.execute({"prompt": str(order)}, ctx)
            self.marked.append(order)
            return "refunded"

        def pay_the_order(request):
            return tool_call("pay", amount=int(request["messages"][-1]["content"]))

        self.lead = member("lead", refund_next)
        self.model = ScriptedModel({"lead": [tool_call("refund_next"), "ok"], "clerk": [pay_the_order, "paid"]})

    async def approve_with(self, orders, stored):
        first = await self.lead.run("go", in_process=self.model, **stored)
        self.orders = orders
        return await self.lead.resume(Answer(first.pending.id, True), in_process=self.model, **stored)


async def test_a_tool_gets_its_child_back_for_the_same_prompt(stored):
    result = await (refunds := Refunds()).approve_with([1, 2], stored)
    assert (result.status, refunds.paid, refunds.marked) == ("done", [1], [1])


async def test_a_tool_does_not_get_the_child_of_another_prompt(stored):
    result = await (refunds := Refunds()).approve_with([2], stored)
    assert (result.status, refunds.paid, refunds.marked) == ("error", [], [])


async def test_an_approved_child_that_is_left_unclaimed_is_an_error(stored):
    result = await (refunds := Refunds()).approve_with([], stored)
    assert (result.status, refunds.paid, result.requests) == ("error", [], [])
    assert "clerk on '1'" in result.text and "has not run" in result.text


def paying():
    return ScriptedModel([tool_call("pay", amount=40), "ok"])


async def test_a_deploy_that_adds_a_parameter_asks_again_with_all_arguments(stored):
    old, paid = till(approval=True)

    @define_tool(approval=True)
    async def pay(amount: int, currency: str = "EUR") -> None:
        paid.append((amount, currency))

    first = await member("clerk", old).run("go", in_process=paying(), **stored)
    again = await member("clerk", pay).resume(Answer(first.pending.id, True), in_process=paying(), **stored)
    assert (again.status, again.pending.args, paid) == ("pending", {"amount": 40, "currency": "EUR"}, [])
    last = await member("clerk", pay).resume(Answer(again.pending.id, True), in_process=paying(), **stored)
    assert (last.status, paid) == ("done", [(40, "EUR")])


def with_an_account(amount: int, account: str) -> str:
    return f"paid {amount} to {account}"


def with_a_list(amount: list[int]) -> str:
    return f"paid {amount}"


@pytest.mark.parametrize(
    ("pay", "edit"), [(with_an_account, {"amount": 40, "account": "A"}), (with_a_list, {"amount": [40]})]
)
async def test_a_call_that_a_deploy_made_invalid_waits_for_an_edit(stored, pay, edit):
    first = await member("clerk", till(approval=True)[0]).run("go", in_process=paying(), **stored)
    clerk = member("clerk", define_tool(pay, name="pay", approval=True))
    again = await clerk.resume(Answer(first.pending.id, True), in_process=paying(), **stored)
    assert (again.status, again.pending.args) == ("pending", {"amount": 40}) and "has changed" in again.pending.prompt
    with pytest.raises(ConfigError, match="the request stays open"):
        await clerk.resume(Answer(again.pending.id, True), in_process=paying(), **stored)
    last = await clerk.resume(Answer(again.pending.id, True, args=edit), in_process=paying(), **stored)
    assert last.status == "done" and results(last.messages)[0].endswith(pay(**edit))


async def test_a_wait_for_that_only_says_yes_to_an_invalid_call_is_asked_once(stored):
    asked = []

    def wait_for(request):
        asked.append(request)
        return Answer(request.id, True)

    first = await member("clerk", till(approval=True)[0]).run("go", in_process=paying(), **stored)
    clerk = member("clerk", define_tool(with_an_account, name="pay", approval=True))
    last = await clerk.resume(Answer(first.pending.id, True), in_process=paying(), wait_for=wait_for, **stored)
    assert len(asked) == 1 and results(last.messages)[0].startswith("invalid arguments")


@pytest.mark.parametrize("edit", [{"amount": "forty"}, {"amount": 20, "tip": 1}, {}])
async def test_an_edit_that_does_not_fit_leaves_the_request_open(stored, edit):
    pay, paid = till(approval=True)
    clerk = member("clerk", pay)
    id = (await clerk.run("go", in_process=paying(), **stored)).pending.id
    with pytest.raises(ConfigError, match="the request stays open"):
        await clerk.resume(Answer(id, True, args=edit), in_process=paying(), **stored)
    await clerk.resume(Answer(id, True, args={"amount": 20}), in_process=paying(), **stored)
    assert paid == [20]


@pytest.mark.parametrize("in_a_child", [False, True])
async def test_a_run_that_had_deps_raises_without_them_before_the_answer_is_used(stored, in_a_child):
    accounts = []

    @define_tool(approval=True)
    async def pay(amount: int, ctx: ToolContext) -> None:
        accounts.append(ctx.deps)

    clerk = member("clerk", pay)
    top = member("lead", team=[clerk]) if in_a_child else clerk
    model = ScriptedModel({"lead": [task("clerk"), "ok"], "clerk": [tool_call("pay", amount=40), "paid"]})
    yes = Answer((await top.run("go", in_process=model, deps="acme", **stored)).pending.id, True)
    with pytest.raises(HandleStateError, match="pass deps= again"):
        await top.resume(yes, in_process=model, **stored)
    assert ((await top.resume(yes, in_process=model, deps="acme", **stored)).status, accounts) == ("done", ["acme"])


async def test_a_childs_approved_call_runs_while_its_sibling_still_works(autojump_clock):
    paid_at = []

    @define_tool(approval=True)
    async def pay() -> None:
        paid_at.append(trio.current_time())

    @define_tool
    async def dig() -> None:
        await trio.sleep(3600)

    lead = member("lead", team=[member("clerk", pay), member("miner", dig)])
    script = {
        "lead": [[task("clerk"), task("miner")], "ok"],
        "clerk": [tool_call("pay"), "paid"],
        "miner": [tool_call("dig"), "dug"],
    }
    async with runtime(lead, script) as rt:
        ticket = rt.wake(rt.spawn(rt.root, lead), "go")
        await trio.sleep(10)
        rt.answer(Answer(rt.pending()[0].id, True))
        assert ((await rt.wait(ticket)).status, paid_at) == ("done", [10])


async def test_an_idempotent_tool_is_not_entered_again_after_an_interrupt(autojump_clock):
    entries, clerk = [], member("clerk", till(approval=True)[0])

    @define_tool(idempotent=True)
    async def relay(ctx: ToolContext):
        entries.append(ctx.call_id)
        return await clerk.as_tool().execute({"prompt": "go"}, ctx)

    model = ScriptedModel({"boss": [tool_call("relay")], "clerk": [tool_call("pay", amount=1)]})
    async with runtime(member("boss", relay), model) as rt:
        handle = rt.spawn(rt.root, "boss")
        result = await rt.wait(rt.wake(handle, "go"))
        rt.answer(Answer(result.pending.id, True))
        rt.interrupt(handle)
        assert (await rt.wait(handle)).status == "interrupted"
    assert len(entries) == 1
