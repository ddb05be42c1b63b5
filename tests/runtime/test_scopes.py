"""Nothing outlives its scope."""

import signal

import pytest
import trio
from promises.flaky_store import FlakyStore
from support.cast import hang, living_tasks, member, runtime, slow, task
from trio.testing import wait_all_tasks_blocked

from toolnexus import define_tool
from toolnexus.agents import Budget
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call


async def test_a_cancel_at_depth_three_through_task_and_as_tool_leaves_no_task_and_no_socket():
    blocked = []

    async def block(request):
        blocked.append(request)
        if len(blocked) == 4:
            scope.cancel()
        await trio.sleep_forever()

    top = member("top", team=[member("middle", member("leaf").as_tool())])
    script = {"top": [[task("middle")] * 2], "middle": [[tool_call("leaf", prompt="")] * 2], "leaf": [block]}
    async with open_endpoint(ScriptedModel(script)) as endpoint:
        before = living_tasks()
        with trio.CancelScope() as scope:
            await top.run("go", llm=endpoint.llm)
        assert scope.cancelled_caught
        with trio.fail_after(5):
            await endpoint.wait_until_disconnected()
        await wait_all_tasks_blocked()
        assert living_tasks() == before and endpoint.connections >= 4


async def test_interrupt_aborts_the_http_request():
    reached = trio.Event()

    async def block(request):
        reached.set()
        await trio.sleep_forever()

    async with open_endpoint(ScriptedModel([block])) as endpoint, runtime(member("a"), None, llm=endpoint.llm) as rt:
        rt.wake(h := rt.spawn(rt.root, "a"), "go")
        await reached.wait()
        rt.interrupt(h)
        with trio.fail_after(5):
            await endpoint.wait_until_disconnected()
        assert (await rt.wait(h)).estimated_tokens > 0


async def test_the_task_tree_mirrors_the_handle_tree():
    names = []

    @define_tool
    async def look() -> str:
        task = trio.lowlevel.current_task()
        while task.name != "root":
            names.append(task.name)
            task = task.parent_nursery.parent_task
        return ""

    async with runtime(member("a", look), [tool_call("look"), "ok"]) as rt:
        await rt.wait(rt.wake(rt.spawn(rt.spawn(rt.root, "a"), "a"), "go"))
    assert names == ["root/a.1/a.1 turn", "root/a.1/a.1", "root/a.1"]


@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt(), ExceptionGroup("mine", [ValueError()])])
async def test_an_exception_in_the_body_comes_out_as_itself_with_no_grace(error, autojump_clock):
    before, caught = living_tasks(), None
    try:
        async with runtime(member("a"), [hang]) as rt:
            rt.wake(h := rt.spawn(rt.root, "a"), "go")
            await wait_all_tasks_blocked()
            raise error
    except BaseException as raised:
        caught = raised
    assert repr(caught) == repr(error)
    assert (trio.current_time(), h.state, h.last_result.status, living_tasks()) == (0, "closed", "closed", before)


async def test_a_keyboard_interrupt_in_a_parallel_tool_comes_out_as_itself():
    @define_tool
    async def press():
        raise KeyboardInterrupt

    model = ScriptedModel({"boss": [[task("w"), task("idle")]], "w": [tool_call("press")], "idle": [hang]})
    with pytest.raises(KeyboardInterrupt):
        await member("boss", team=[member("w", press), member("idle")]).run("go", in_process=model)


async def test_cancelling_one_request_cancels_no_other(autojump_clock):
    async with runtime(member("a"), [slow(5, "ok")]) as rt, trio.open_nursery() as nursery:
        nursery.start_soon(rt.run, "a", "stays")
        await wait_all_tasks_blocked()
        with trio.move_on_after(1):
            await rt.run("a", "leaves")
        assert [view.state for view in rt.list()] == ["running", "closed"]
    assert [view.status for view in rt.list()] == ["done", "interrupted"]


async def test_leaving_the_runtime_ends_the_runs_of_callers_outside_it(autojump_clock):
    statuses = []

    async def request():
        statuses.append((await rt.run("a", "go")).status)

    async with trio.open_nursery() as nursery:
        async with runtime(member("a"), [hang], shutdown_ms=2000) as rt:
            nursery.start_soon(request)
            await wait_all_tasks_blocked()
        assert ([view.state for view in rt.list()], trio.current_time()) == (["closed"], 2)
    assert statuses == ["closed"]


async def test_a_model_that_never_blocks_can_still_be_cancelled():
    steps = []

    async def generate(request):
        steps.append(request)
        if len(steps) == 3:
            scope.cancel()
        return {"tool_calls": [tool_call("nothing")]}

    with trio.CancelScope() as scope:
        await member("a").run("go", in_process=generate)
    assert (scope.cancelled_caught, len(steps)) == (True, 3)


async def test_a_stored_runtime_that_is_left_at_once_runs_none_of_the_users_code(tmp_path):
    ran = []
    a = member("a", on_spawn=ran.append, hooks={"before_llm": ran.append}, on_metric=ran.append)
    stored = {"store": SqliteStore(tmp_path / "runs.db"), "run_id": "r"}
    async with runtime(a, None, **stored) as rt:
        rt.wake(rt.spawn(rt.root, "a"), "go")
    assert ran == []
    async with runtime(a, ["ok"], **stored) as rt:
        assert [result.text for result in await rt.wait_all(rt.recover())] == ["ok"]
        assert ran[0] is rt.get("root/a.1")


async def test_a_run_whose_queued_wake_was_dropped_just_before_a_crash_is_closed_on_restore():
    class Memory:
        def __init__(self):
            self.records = []

        async def open(self, run_id):
            return self

        async def read(self):
            return self.records

        async def append(self, records, **_):
            self.records += records

        async def aclose(self):
            pass

    store = Memory()
    async with runtime(member("a"), [hang], store=store, budget=Budget(max_concurrent=1)) as rt:
        rt.wake(rt.spawn(rt.root, "a"), "takes the slot")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(rt.run, "a", "queues")
            await wait_all_tasks_blocked()
            rt.interrupt(rt.get("root/a.2"))
    del store.records[next(at for at, record in enumerate(store.records) if b'"dropped"' in record) + 1 :]
    async with runtime(member("a"), [hang], store=store) as rt:
        assert rt.get("root/a.2").state == "closed"


async def test_a_failing_store_does_not_hide_a_keyboard_interrupt():
    a, store = member("a"), FlakyStore()
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        async with runtime(a, [], store=store) as rt:
            store.failing = "lost"
            rt.spawn(rt.root, a)
            raise KeyboardInterrupt
    assert store.failed and not store.owned


def test_ctrl_c_comes_out_of_a_stream_that_is_cancelled_while_it_opens():
    async def main():
        async with runtime(member("a"), [hang]) as rt:
            with trio.CancelScope() as scope:
                scope.cancel()
                trio.lowlevel.enable_ki_protection(lambda: signal.raise_signal(signal.SIGINT))()  # trio holds it
                async with rt.stream("a", "go"):
                    pass

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
