import asyncio

import pytest
from support.cast import member, yes

from toolnexus import create_in_process_client, create_toolkit, define_tool
from toolnexus.agents import open_conversations
from toolnexus.stores import SqliteStore, StoreError
from toolnexus.testing import ScriptedModel, tool_call


def test_a_conversation_streams_and_runs_its_tools_on_the_callers_loop(tmp_path):
    loops = []

    @define_tool(approval=True)
    async def look() -> str:
        loops.append(asyncio.get_running_loop())
        return "seen"

    async def main():
        model, store = ScriptedModel([tool_call("look"), "all good"]), SqliteStore(tmp_path / "runs.db")
        async with open_conversations(member("a", look), in_process=model, store=store) as chats:
            await chats.send("k", "go")
            [waiting] = await chats.pending()
            async with chats.stream_resume("k", yes(waiting.request)) as events:
                text = "".join([event.delta async for event in events if event.type == "text"])
            assert (text, events.result.status, len(await chats.history("k"))) == ("all good", "done", 4)
        assert loops == [asyncio.get_running_loop()]

    asyncio.run(main())


@pytest.mark.parametrize("how", ["agent", "client", "conversation", "send"])
@pytest.mark.parametrize("leave", ["cancel", "raise"])
def test_leaving_early_has_stopped_the_tool_when_it_returns(how, leave):
    log, model = [], ScriptedModel([tool_call("work")])

    async def main():
        working = asyncio.Event()

        @define_tool
        async def work() -> str:
            working.set()
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.01)
                log.append("unwound")

        async def use():
            async with open_conversations(member("a", work), in_process=model) as chats:
                if how == "send":
                    await chats.send("k", "go")
                if how == "client":
                    toolkit = await create_toolkit(builtins=False, extra_tools=[work])
                    stream = create_in_process_client(generate=model).stream("go", toolkit)
                else:
                    stream = (
                        member("a", work).stream("go", in_process=model) if how == "agent" else chats.stream("k", "go")
                    )
                async with stream:
                    await working.wait()
                    await asyncio.Event().wait() if leave == "cancel" else {}["the host's own"]

        task = asyncio.create_task(use())
        await working.wait()
        if cancels := leave == "cancel" or how == "send":
            task.cancel()
        with pytest.raises(asyncio.CancelledError if cancels else KeyError):
            await task
        assert log == ["unwound"] and asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())


def test_a_failure_on_our_side_comes_out_as_itself(tmp_path):
    async def main():
        (tmp_path / "runs.db").write_text("not a database, though long enough to look like one" * 50)
        with pytest.raises(StoreError):
            async with member("a").stream(
                "go", in_process=ScriptedModel(["x"]), store=SqliteStore(tmp_path / "runs.db")
            ):
                await asyncio.Event().wait()
        assert not asyncio.current_task().cancelling()

    asyncio.run(main())
