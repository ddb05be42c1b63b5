import pytest
from support.cast import member, yes
from support.desk import Desk, offered
from support.shop import ReleasedStore, assert_valid

from toolnexus import Answer, ConfigError, ProviderError, define_tool
from toolnexus.agents import Budget, open_conversations
from toolnexus.stores import StoreError
from toolnexus.testing import replay


def serve(desk, options, **more):
    return open_conversations(desk.triage, in_process=desk.model, **options, **more)


async def test_later_messages_go_to_the_other_agent_who_can_hand_back_to_any_earlier_one(options):
    desk = Desk()
    async with serve(desk, options) as chats:
        first = await chats.send("k", "hello", message_id="m1")
        await chats.send("k", "to billing")
        assert (await chats.send("k", "hello")).text == "billing: hello"
        assert (await chats.send("other", "hello")).agent == "triage"
        await chats.send("k", "to legal")
        assert (offered(desk.requests[-1]), (await chats.inspect("k")).agent) == (["billing", "triage"], "legal")
        assert (await chats.result("k", "m1")).agent == first.agent == "triage"
        assert (await chats.send("k", "to triage")).agent == "triage"
        assert desk.requests[-1]["messages"][0]["content"] == "You are triage."
        assert_valid(await chats.history("k"))


async def test_a_handoff_outlasts_restarts_and_snapshots(store):
    desk = Desk()
    async with serve(desk, {"store": store}) as chats:
        await chats.send("k", "to billing", message_id="m1")
        for _ in range(3):
            await chats.send("k", "x" * 5000)
    assert (await store._peek("k", None)).snapshot
    async with serve(desk, {"store": store}) as chats:
        assert (await chats.send("k", "to triage")).agent == "triage"
        assert [each["model"] for each in desk.requests[-2:]] == ["billing", "triage"]
        assert (await chats.result("k", "m1")).agent == "billing"


async def test_the_host_hands_over_with_no_model_call(options):
    desk = Desk()
    async with serve(desk, options) as chats:
        await chats.handoff("k", "legal")
        assert (desk.requests, (await chats.inspect("k")).agent) == ([], "legal")
        assert (await chats.send("k", "hello")).text == "legal: hello"
        await chats.handoff("k", "triage")
        assert (await chats.resume("k")).agent == "legal"
        assert (await chats.send("k", "hello")).text == "triage: hello"
        with pytest.raises(ConfigError, match="unknown agent 'sales'"):
            await chats.handoff("k", "sales")


async def test_open_requests_stay_with_the_agents_that_made_them(options):
    desk = Desk()
    async with serve(desk, options) as chats:
        [one] = (await chats.send("k", "to billing, pay 1")).requests
        [two] = (await chats.send("k", "pay 2")).requests
        await chats.send("k", "to legal")
        result = await chats.resume("k", yes(one), yes(two))
        assert (one.agent, two.agent, desk.paid) == ("triage", "billing", [("triage", 1), ("billing", 2)])
        assert result.agent == "legal" and "paid 1" in result.text and "paid 2" in result.text
        assert desk.requests[-1]["messages"][0]["content"] == "You are legal."


async def test_a_turn_that_waits_is_finished_by_its_agent_and_answered_by_the_one_that_the_host_chose(options):
    desk = Desk()
    async with serve(desk, options) as chats:
        [request] = (await chats.send("k", "pay 1")).requests
        await chats.handoff("k", "billing")
        assert (await chats.inspect("k")).agent == "billing"
        assert ((await chats.resume("k", yes(request))).text, desk.paid) == ("billing: paid 1", [("triage", 1)])


async def test_a_removed_agents_conversation_returns_to_the_first_whose_model_is_told(options):
    desk = Desk()
    async with serve(desk, options) as chats:
        await chats.send("k", "to billing")
        [request] = (await chats.send("k", "pay 1")).requests
        await chats.reload(member("triage", desk.till("triage"), soul="You are alone."))
        with pytest.raises(StoreError, match="'billing' no longer has"):
            await chats.resume("k", yes(request))
        async with chats.stream_resume("k", Answer(request.id, False)) as events:
            moves = [(event.agent, event.to) async for event in events if event.type == "handoff"]
        assert (moves, events.result.agent, desk.paid) == ([("billing", "triage")], "triage", [])
        sent = desk.requests[-1]
        assert (sent["messages"][0]["content"], offered(sent)) == ("You are alone.", [])
        assert "billing no longer exists" in sent["messages"][-1]["content"]


async def test_the_tools_of_a_call_outlast_a_handoff_but_not_the_call(options):
    desk, extra = Desk(), define_tool(lambda: "seen", name="look", description="looks")
    async with serve(desk, options) as chats:
        await chats.send("k", "to billing", tools=[extra])
        await chats.send("k", "hello")
        has_it = ["look" in [tool["function"]["name"] for tool in each["tools"]] for each in desk.requests]
        assert (has_it, desk.requests[-1]["model"]) == ([True, True, False], "billing")


async def test_the_other_agents_budget_ends_when_it_hands_back(options):
    desk = Desk(billing={"budget": Budget(max_tool_calls=0)})
    async with serve(desk, options) as chats:
        await chats.send("k", "to billing")
        assert (await chats.send("k", "to legal")).limit == "maxToolCalls"
        await chats.handoff("k", "triage")
        assert (await chats.send("k", "pay 1")).status == "pending"


async def test_the_default_compaction_outlasts_a_handoff(options):
    desk = Desk()

    async def model(request):
        if len(str(request["messages"])) > 30_000 and request["tools"]:
            raise ProviderError("too long", status=400, reason="too_long")
        return await desk.model(request) if request["tools"] else {"content": "a summary"}

    async with open_conversations(desk.triage, in_process=model, **options) as chats:
        await chats.send("k", "to billing")
        results = [await chats.send("k", "word " * 800) for _ in range(8)]
        assert {(result.status, result.agent) for result in results} == {("done", "billing")}
        assert "a summary" in str(desk.requests[-1]["messages"])


async def test_a_crash_after_any_write_neither_loses_nor_repeats_the_handoff():
    desk, store = Desk(), ReleasedStore()
    async with serve(desk, {"store": store}) as chats:
        await chats.send("k", "to billing", message_id="m")
    records = store.runs["k"]
    for end in (at for at in range(len(records)) if b'"handing"' not in records[at - 1]):  # written with its result
        store.runs["k"] = records[:end]
        async with serve(desk, {"store": store}) as chats:
            assert (await chats.send("k", "to billing", message_id="m")).agent == "billing"
        assert sum(b'"type":"handoff"' in record for record in store.runs["k"]) == 1


async def test_a_submitted_message_tells_of_its_handoff(store):
    async with serve(Desk(), {"store": store}) as chats:
        id = await chats.submit("k", "to billing")
        for _ in ("live", "from the journal"):
            async with chats.attach("k", id) as events:
                told = [(event.type, event.agent) async for event in events if event.type in ("handoff", "text")]
            assert (told, events.result.agent) == ([("handoff", "triage"), ("text", "billing")], "billing")


async def test_rewind_and_fork_go_back_to_the_agent_that_had_the_conversation(options):
    desk = Desk()
    async with serve(desk, options) as chats:
        for id, text in enumerate(["hello", "to billing", "to legal"]):
            await chats.send("k", text, message_id=str(id))
        authors = [line["author"] for line in await chats.dialogue("k") if line["role"] == "assistant"]
        assert authors == ["triage", "billing", "legal"]
        await chats.fork("k", "whole")
        await chats.fork("k", "part", before="2")
        await chats.rewind("k", before="1")
        texts = [(await chats.send(key, "hi")).text for key in ("whole", "part", "k")]
        assert texts == ["legal: hi", "billing: hi", "triage: hi"]
        assert (desk.requests[-1]["messages"][0]["content"], offered(desk.requests[-1])) == (
            "You are triage.",
            ["billing"],
        )


async def test_a_replay_follows_the_recorded_handoffs():
    desk = Desk()
    async with serve(desk, {}) as chats:
        results = [await chats.send("k", text) for text in ("to billing", "hello", "to triage")]
        again = await replay(desk.triage, await chats.history("k"))
    assert [(each.agent, each.text) for each in again] == [(each.agent, each.text) for each in results]
