"""A conversation compacts without being asked to."""

import json

import pytest

from toolnexus import ProviderError, compactor
from toolnexus.agents import Budget, agent, open_conversations
from toolnexus.stores import SqliteStore

PLAIN = agent("a", does="talks", soul="Be brief.")
LONG = "word " * 200


class Model:
    def __init__(self, window=10**9, summarizes=True):
        self.window, self.summarizes, self.answered, self.summaries = window, summarizes, [], []

    async def __call__(self, request):
        if len(text := json.dumps(request["messages"])) > self.window:
            raise ProviderError("This model's maximum context length is exceeded.", status=400)
        if "You summarize" not in request["messages"][0]["content"]:
            self.answered.append(text)
            return {"content": "Fine.", "usage": {"total_tokens": 1}}
        if not self.summarizes:
            raise ProviderError("Overloaded.", status=503)
        self.summaries.append(text)
        return {"content": "THE SUMMARY", "usage": {"total_tokens": 1000}}


async def talk(chats, count, text=LONG):
    return [await chats.send("k", f"Message {n}. {text}") for n in range(count)]


@pytest.mark.parametrize("hooks", [None, {"before_llm": lambda event: None}, {"after_tool": lambda event: None}])
async def test_a_conversation_outlives_the_window_whatever_its_hooks(hooks):
    model = Model(10_000)
    async with open_conversations(PLAIN, in_process=model, hooks=hooks) as chats:
        assert {result.status for result in await talk(chats, 30)} == {"done"}
        assert len(await chats.history("k")) == 61
    assert "THE SUMMARY" in model.answered[-1]


async def test_a_large_conversation_is_summarised_before_any_refusal():
    model = Model()
    async with open_conversations(PLAIN, in_process=model) as chats:
        await talk(chats, 12, LONG * 50)
    assert max(map(len, model.answered)) <= 400_000 and "THE SUMMARY" in model.answered[-1]


async def test_a_compactor_in_a_hook_replaces_the_default():
    model, compact = Model(), compactor(max_tokens=500_000)

    async def wrapped(event):
        return await compact(event)

    async with open_conversations(PLAIN, in_process=model, hooks={"before_llm": wrapped}) as chats:
        await talk(chats, 12, LONG * 50)
    assert not model.summaries and len(model.answered[-1]) > 600_000


async def test_the_summary_counts_against_the_budget():
    async with open_conversations(PLAIN, in_process=Model(10_000), budget=Budget(max_tokens=1020)) as chats:
        assert (await talk(chats, 30))[-1].limit == "maxTokens"


async def test_a_summary_survives_a_restart(tmp_path):
    for count in 12, 1:
        model = Model(10_000)
        async with open_conversations(PLAIN, in_process=model, store=SqliteStore(tmp_path / "s.db")) as chats:
            await talk(chats, count)
    assert not model.summaries and "THE SUMMARY" in model.answered[0]


async def test_a_paste_that_is_too_long_fails_alone():
    model = Model(10_000)
    async with open_conversations(PLAIN, in_process=model) as chats:
        await talk(chats, 5)
        assert (await chats.send("k", "log line\n" * 10_000)).error.reason == "too_long"
        assert (await chats.send("k", "Never mind.")).status == "done"
    assert not any("log line" in each for each in model.answered + model.summaries)
    assert all(f"Message {n}." in model.answered[-1] for n in range(5)) and "too long" in model.answered[-1]


async def test_a_failed_summary_drops_nothing_that_the_model_still_takes():
    model = Model(summarizes=False)
    async with open_conversations(PLAIN, in_process=model) as chats:
        await talk(chats, 10, LONG * 50)
    assert all(f"Message {n}." in model.answered[-1] for n in range(10))


async def test_with_no_summary_a_full_window_costs_only_the_oldest_messages():
    model = Model(20_000, summarizes=False)
    async with open_conversations(PLAIN, in_process=model) as chats:
        assert {result.status for result in await talk(chats, 40)} == {"done"}
    assert min(map(len, model.answered[20:])) > 14_000


async def test_compact_needs_no_hook():
    async with open_conversations(PLAIN, in_process=Model()) as chats:
        await talk(chats, 5)
        assert "THE SUMMARY" in json.dumps((await chats.compact("k")).messages)


@pytest.mark.parametrize("soul", [None, "Be brief."])
async def test_compacting_an_empty_conversation_does_nothing(soul):
    async with open_conversations(agent("a", does="x", soul=soul), in_process=Model()) as chats:
        result = await chats.compact("new")
    assert (result.status, result.total_tokens) == ("done", 0)
