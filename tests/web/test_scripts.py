"""A script behind the console."""

import trio
from support.console_kit import act, watching
from support.script_kit import Author, lead
from support.workflow_kit import payments

from toolnexus import define_tool

CODE = "found = await asyncio.gather(reader('a'), reader('b'), wait())\nawait pay(amount=len(found))"


async def test_the_console_shows_a_script_with_its_agents_and_answers_it(serve):
    (pay, paid), seen = payments(approval=True), trio.Event()
    wait = define_tool(seen.wait, name="wait", description="Waits.")
    async with serve(lead(pay, wait), llm=None, in_process=Author(CODE)) as ann, watching(ann) as page:
        await act(ann, "send", text="go")
        await page.until(chat=CODE, tree="2 of 3 calls have ended")
        assert "keyword" in page["chat"].values("class")
        seen.set()
        await page.until("waiting", requests="lead.1 / script.1 as lead wants to run pay")
        await act(ann, "answer", answers=[{"id": page.requests()[0], "ok": True}])
        await page.until("done", tree="2 agents")
        async with watching(ann) as reloaded:
            assert page.agents() == reloaded.agents() and page.agents()["lead.1/script.1/reader.2"] == "done"
    assert paid == [3]
