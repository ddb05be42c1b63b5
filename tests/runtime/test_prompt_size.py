"""A prompt over the limit is refused before any model or store sees it, whichever way it comes in."""

import pytest
from support.cast import member, results, runtime

from toolnexus import ConfigError, Document, create_in_process_client
from toolnexus.agents import InboxItem, open_conversations
from toolnexus.testing import ScriptedModel, tool_call

LIMIT = 10_000_000
CLERK = member("clerk")


@pytest.fixture(scope="module")
def huge():
    return "x" * (LIMIT + 1)


@pytest.fixture
def model():
    yield (model := ScriptedModel(["ok"]))
    assert not model.requests


def refused():
    return pytest.raises(ConfigError, match="10,000,001 characters, over the limit of 10,000,000")


async def test_a_prompt_at_the_limit_is_answered():
    assert (await CLERK.run("x" * LIMIT, in_process=ScriptedModel(["ok"]))).text == "ok"


async def test_a_run_refuses_it(huge, model):
    with refused():
        await CLERK.run(huge, in_process=model)
    with refused():
        await create_in_process_client(generate=model).run(huge)


async def test_the_parts_of_a_prompt_count_together(huge, model):
    with refused():
        await CLERK.run([huge[10:], Document(b"x" * 10, "text/plain")], in_process=model)


def test_a_text_document_is_refused_when_it_is_made(huge):
    with refused():
        Document(huge.encode(), "text/plain")


async def test_the_files_of_a_prompt_have_a_limit_together(model):
    pdf = Document(b"%PDF-1.4".ljust(1 << 20), "application/pdf")
    with pytest.raises(ConfigError, match="over the limit of 100 MiB"):
        await CLERK.run([pdf] * 101, in_process=model)


async def test_a_runtime_refuses_it(huge, model):
    async with runtime(CLERK, model) as rt:
        handle = rt.spawn(rt.root, CLERK)
        for verb in rt.wake, rt.post:
            with refused():
                verb(handle, huge)
        with refused():
            async with rt.map(CLERK, [huge]) as items:
                await anext(items)


async def test_a_conversation_refuses_it(huge, model):
    async with open_conversations(CLERK, in_process=model) as chats:
        with refused():
            await chats.send("k", huge)
        with refused():
            await chats.send("k", InboxItem(text=huge))
        assert await chats.history("k") == []


async def test_a_model_that_delegates_it_is_told(huge):
    model = ScriptedModel({"lead": [tool_call("clerk", prompt=huge), "ok"]})
    result = await member("lead", CLERK.as_tool()).run("go", in_process=model)
    assert "over the limit of 10,000,000" in results(result.messages)[0]


async def test_a_background_tasks_result_is_cut_to_it(huge):
    start = tool_call("start_task", agent="clerk", prompt="go")
    model = ScriptedModel({"lead": [start, "waiting", "ok"], "clerk": [huge]})
    lead = member("lead", team=[CLERK], background=True)
    result = await lead.run("go", in_process=model, max_tool_output_chars=2 * LIMIT)
    assert result.status == "done"
    assert any("[cut: the whole result has 10,000," in each["content"] for each in result.messages if each["content"])
