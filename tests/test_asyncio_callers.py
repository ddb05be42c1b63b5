import asyncio
import contextvars

import httpx
import pytest
from support.cast import echo, member, task, till, yes

from toolnexus import create_toolkit, define_tool
from toolnexus.agents import AgentRuntime
from toolnexus.testing import ScriptedModel, tool_call

user = contextvars.ContextVar("user")


def test_async_tools_of_concurrent_runs_come_back_to_their_callers_loop_and_context():
    @define_tool
    async def who() -> str:
        await asyncio.sleep(0)
        return f"{user.get()} {id(asyncio.get_running_loop())}"

    model = ScriptedModel({"boss": [task("w"), echo], "w": [tool_call("who"), echo]})

    async def one(name):
        user.set(name)
        return (await member("boss", team=[member("w", who)]).run("go", in_process=model)).text

    async def main():
        assert await asyncio.gather(*map(one, "abc")) == [f"{n} {id(asyncio.get_running_loop())}" for n in "abc"]

    asyncio.run(main())


def test_a_timeout_stops_the_tools_before_it_raises():
    log = []

    async def main():
        @define_tool
        async def stuck() -> str:
            try:
                timeout.reschedule(0)
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.01)
                log.append("cleaned up")

        try:
            async with asyncio.timeout(None) as timeout:
                await member("a", stuck).run("go", in_process=ScriptedModel([tool_call("stuck")]))
        except TimeoutError:
            log.append("raised")

    asyncio.run(main())
    assert log == ["cleaned up", "raised"]


def test_resume_toolkits_and_a_hosts_client_work():
    pay, paid = till(approval=True)

    async def reply(request):
        await asyncio.sleep(0)
        return httpx.Response(200, json={"choices": [{"message": {"content": "hi"}}]})

    async def main():
        parked = await member("a", pay).run("go", in_process=ScriptedModel([tool_call("pay", amount=1), "ok"]))
        assert (await parked.runtime.resume(yes(parked.pending))).text == "ok"
        await (await create_toolkit(extra_tools=[pay])).execute("pay", {"amount": 2})
        async with httpx.AsyncClient(transport=httpx.MockTransport(reply)) as http:
            assert (await member("a").run("go", llm={"base_url": "http://mock.local"}, transport=http)).text == "hi"

    asyncio.run(main())
    assert paid == [1, 2]


def test_the_runtime_itself_says_that_it_needs_trio():
    async def main():
        async with AgentRuntime():
            pass

    with pytest.raises(RuntimeError, match="needs trio"):
        asyncio.run(main())


def test_a_run_that_parked_on_one_loop_resumes_on_another():
    @define_tool(approval=True)
    async def wire() -> str:
        await asyncio.sleep(0)
        return "sent"

    parked = asyncio.run(member("a", wire).run("go", in_process=ScriptedModel([tool_call("wire"), echo])))
    assert asyncio.run(parked.runtime.resume(yes(parked.pending))).text == "sent"
