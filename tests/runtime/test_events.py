"""No delta or event is dropped in silence."""

import pytest
import trio
from support.cast import hang, living_tasks, member, nap, runtime, task
from trio.testing import wait_all_tasks_blocked

from toolnexus import ProviderError
from toolnexus.agents import DoneEvent, ListenerLagged, TextEvent
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call


async def test_a_stream_tells_the_whole_story_and_ends_with_its_own_done():
    model = ScriptedModel({"boss": [task("w"), "all done"], "w": ["part"]})
    async with member("boss", team=[member("w")]).stream("go", in_process=model) as events:
        seen = [event async for event in events]
    assert " ".join(f"{event.agent}:{event.type}" for event in seen if event.type not in ("state", "usage")) == (
        "boss:spawned boss:tool_call w:spawned w:text w:done boss:tool_result boss:text boss:done"
    )
    assert seen[-1] == DoneEvent("root/boss.1", "boss", events.result) and events.result.text == "all done"
    assert sum(event.total_tokens for event in seen if event.type == "usage") == events.result.total_tokens


async def test_the_model_streams_only_while_somebody_listens_to_that_subtree():
    model = ScriptedModel({"boss": [task("w"), "ok"], "w": ["one two three"]})
    boss = member("boss", team=[member("w")])
    async with open_endpoint(model) as endpoint, runtime(boss, None, llm=endpoint.llm) as rt:
        heard = rt.spawn(rt.root, "boss")
        async with rt.events(heard) as events:
            await rt.run("w", "unheard")
            await rt.wait(rt.wake(heard, "go"))
            await rt.close(heard)
            deltas = [(event.handle_id, event.delta) async for event in events if isinstance(event, TextEvent)]
    assert deltas == [*(("root/boss.1/w.1", word) for word in ("one ", "two ", "three")), ("root/boss.1", "ok")]
    assert [bool(request.get("stream")) for request in model.requests] == [False, True, True, True]


async def test_leaving_a_stream_early_closes_its_socket():
    async with open_endpoint(ScriptedModel(["word " * 99]), chunk_delay_ms=10_000) as endpoint:
        before = living_tasks()
        async with member("a").stream("go", llm=endpoint.llm) as events:
            async for event in events:
                if event.type == "text":
                    break
        with trio.fail_after(5):
            await endpoint.wait_until_disconnected()
        await wait_all_tasks_blocked()
        assert living_tasks() == before


async def test_an_interrupt_keeps_the_text_that_had_streamed():
    async with (
        open_endpoint(ScriptedModel(["half an answer"]), chunk_delay_ms=10_000) as endpoint,
        runtime(member("a"), None, llm=endpoint.llm) as rt,
        rt.events() as events,
    ):
        rt.wake(h := rt.spawn(rt.root, "a"), "go")
        while (await anext(events)).type != "text":
            pass
        rt.interrupt(h)
        assert ((await rt.wait(h)).text, h.messages[-1]) == ("half ", {"role": "assistant", "content": "half "})


async def test_a_retry_is_announced():
    steps = iter([ProviderError("busy", status=503), "fine"])
    async with (
        open_endpoint(ScriptedModel([lambda request: next(steps)])) as endpoint,
        member("a").stream("go", llm=endpoint.llm | {"retries": 1, "retry_base_ms": 1}) as events,
    ):
        assert [event.type async for event in events if event.type in ("retry", "text")] == ["retry", "text"]


async def test_a_cut_call_still_gets_its_result_event():
    async with runtime(member("a", nap), [tool_call("nap", seconds=99), hang]) as rt, rt.events() as events:
        rt.wake(h := rt.spawn(rt.root, "a"), "go")
        await wait_all_tasks_blocked()
        await rt.close(rt.root, force=True)
        [result] = [event.result async for event in events if event.type == "tool_result"]
    assert result.output.startswith("outcome unknown") and h.state == "closed"


async def test_a_lagging_listener_gets_joined_deltas_and_all_of_the_text():
    text = "word " * 500
    async with (
        open_endpoint(ScriptedModel([text])) as endpoint,
        runtime(member("a"), None, llm=endpoint.llm) as rt,
        rt.events() as events,
    ):
        await rt.run("a", "go")
        await rt.close(rt.root)
        deltas = [event.delta async for event in events if event.type == "text"]
    assert "".join(deltas) == text and len(deltas) < 50


async def test_a_listener_that_never_reads_gets_an_error_and_slows_nobody():
    async with runtime(member("a"), [[tool_call("x")] * 50_001, "ok"]) as rt, rt.events() as events:
        assert (await rt.run("a", "go")).text == "ok"
        for _ in range(100_000):
            await anext(events)
        with pytest.raises(ListenerLagged):
            await anext(events)
