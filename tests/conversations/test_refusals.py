"""Whatever a provider or a hook refuses, the conversation goes on."""

import json

import httpx
import pytest
import trio
from support.model_wires import llm

from toolnexus import ConfigError, Image, ProviderError, define_tool
from toolnexus.agents import AgentRuntime, agent, open_conversations
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call

BAD = "BLOCKED-WORD"
FILTERED = "The prompt was filtered by the content policy."
PLAIN = agent("a", does="talks", soul="Be brief.")
PNG = Image(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1", "image/png")


class Model:
    """It refuses a request that has the bad word. It calls a tool if told to, and turns around what it is to repeat."""

    def __init__(self, refusal=FILTERED, status=400, bad=BAD):
        self.refusal, self.status, self.bad, self.requests = refusal, status, bad, []

    async def __call__(self, request):
        self.requests.append(text := json.dumps(request["messages"]))
        if self.bad in text:
            raise ProviderError(self.refusal, status=self.status)
        last = request["messages"][-1]["content"]
        if last == "Look it up.":
            return {"tool_calls": [tool_call("lookup")]}
        return {"content": last[::-1] if last.startswith(BAD[::-1]) else "Fine."}


def refuse_bad(event):
    if BAD in json.dumps(event.get("response") or event["messages"]):
        raise ValueError("not that word")


async def statuses(chats, *prompts):
    return [(await chats.send("k", prompt)).status for prompt in prompts]


@pytest.mark.parametrize(
    ("refusal", "status"),
    [
        (FILTERED, 400),
        ("Flagged.", 403),
        ("Bad character.", 422),
        ("Not Acceptable", 406),
        ("The checks failed.", 446),
        ("ContentPolicyViolationError", 500),
        ("an HTML page: Access denied", 403),
    ],
)
async def test_a_refused_message_is_not_sent_again(refusal, status):
    model = Model(refusal, status)
    async with open_endpoint(model) as endpoint, open_conversations(PLAIN, llm=endpoint.llm) as chats:
        assert await statuses(chats, "Hello.", BAD, "Next.", "More.") == ["done", "error", "done", "done"]
    assert sum(BAD in each for each in model.requests) == 1
    assert "Hello." in model.requests[-1] and "left out" in model.requests[-1]


async def test_a_refusal_is_remembered_over_a_restart_and_the_history_is_whole(tmp_path):
    model = Model()
    for prompt, status in ("Hello.", "done"), (BAD, "error"), ("Next.", "done"):
        async with open_conversations(PLAIN, in_process=model, store=SqliteStore(tmp_path / "s.db")) as chats:
            assert await statuses(chats, prompt) == [status]
            history = await chats.history("k")
    assert len(model.requests) == 3
    assert history[3] == {"role": "user", "content": BAD} and "left out" not in json.dumps(history)


async def test_a_refused_tool_result_leaves_its_call_with_a_note():
    model, lookup = Model(), define_tool(lambda: BAD, name="lookup")
    async with open_conversations(agent("a", does="x", uses={"tools": [lookup]}), in_process=model) as chats:
        assert await statuses(chats, "Look it up.", "Next.") == ["error", "done"]
    prompt, call, result, _ = json.loads(model.requests[-1])
    assert prompt["content"] == "Look it up." and result["tool_call_id"] == call["tool_calls"][0]["id"]
    assert "left out" in result["content"]


async def test_a_refused_attachment_goes_and_its_text_stays():
    model = Model("Could not process the image.", bad="image/png")
    async with open_conversations(PLAIN, in_process=model) as chats:
        assert await statuses(chats, ["My receipt.", PNG], "Next.") == ["error", "done"]
    assert len(model.requests) == 2 and "My receipt." in model.requests[-1] and "left out" in model.requests[-1]


@pytest.mark.parametrize(
    ("refusal", "status"),
    [("Overloaded.", 503), ("Slow down.", 429), ("Incorrect API key.", 401), ("Unsupported parameter: 'top_p'.", 400)],
)
async def test_a_failure_that_is_not_about_the_message_leaves_it_in(refusal, status):
    model = Model(refusal, status)
    async with open_conversations(PLAIN, in_process=model) as chats:
        assert await statuses(chats, BAD) == ["error"]
        model.bad = "nothing"
        assert await statuses(chats, "Next.") == ["done"]
    assert BAD in model.requests[-1]


async def test_continuing_with_no_new_message_tries_the_refused_prompt_again():
    model = Model()
    async with open_conversations(PLAIN, in_process=model) as chats:
        assert await statuses(chats, BAD, None) == ["error", "error"]
        model.bad = "nothing"
        assert await statuses(chats, None, "Next.") == ["done", "done"]
    assert json.loads(model.requests[-1])[1] == {"role": "user", "content": BAD}


@pytest.mark.parametrize("hooks", [None, {"before_llm": refuse_bad}], ids=["provider", "hook"])
async def test_a_reply_that_is_refused_as_input_is_found_and_left_out(hooks):
    model = Model()
    async with open_conversations(PLAIN, in_process=model, hooks=hooks) as chats:
        assert await statuses(chats, "Hello.", BAD[::-1], "Next.", "More.") == ["done", "done", "error", "done"]
    assert "Hello." in model.requests[-1]


async def test_an_old_message_that_a_new_filter_refuses_is_left_out():
    model = Model(bad="nothing")
    async with open_conversations(PLAIN, in_process=model) as chats:
        await statuses(chats, "Hello.", "Two.", "Three.", BAD, "Five.")
        model.bad = BAD
        assert await statuses(chats, "Six.", "Seven.") == ["error", "done"]
    assert "Hello." in model.requests[-1]


@pytest.mark.parametrize("hooks", [None, {"before_llm": refuse_bad}], ids=["provider", "hook"])
async def test_refusals_in_a_row_cost_nothing_of_what_came_before(hooks):
    model = Model()
    async with open_conversations(PLAIN, in_process=model, hooks=hooks) as chats:
        assert await statuses(chats, "Hello.", BAD, BAD, BAD, "Next.") == ["done", *["error"] * 3, "done"]
    assert [each["content"] for each in json.loads(model.requests[-1])[1:3]] == ["Hello.", "Fine."]


async def test_an_interrupt_during_a_try_without_older_messages_puts_them_back():
    refusing, is_trying = Model(), trio.Event()

    async def model(request):
        if request["messages"][-1]["content"] == "Next." and BAD not in json.dumps(request["messages"]):
            is_trying.set()
            await trio.sleep_forever()
        return await refusing(request)

    async with open_conversations(PLAIN, in_process=model) as chats:
        await statuses(chats, BAD[::-1], "Two.")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(chats.send, "k", "Next.")
            await is_trying.wait()
            await chats.interrupt("k")
        refusing.bad = "nothing"
        await statuses(chats, "Last.")
    assert BAD in refusing.requests[-1]


async def test_a_reply_that_after_llm_refused_is_not_sent_back():
    model = Model()
    async with open_conversations(PLAIN, in_process=model, hooks={"after_llm": refuse_bad}) as chats:
        assert await statuses(chats, BAD[::-1], "Next.") == ["error", "done"]
    assert not any(BAD in each for each in model.requests)


@pytest.mark.parametrize("earlier", [[], ["Hello."]])
async def test_the_model_never_sees_what_before_llm_refused(earlier):
    model = Model()
    async with open_conversations(PLAIN, in_process=model, hooks={"before_llm": refuse_bad}) as chats:
        assert (await statuses(chats, *earlier, BAD, "Next."))[-2:] == ["error", "done"]
    assert not any(BAD in each for each in model.requests)
    assert ("left out" in model.requests[-1]) == bool(earlier)


async def test_what_after_llm_returns_is_refused():
    result = await PLAIN.run("Hi.", in_process=Model(), hooks={"after_llm": lambda event: {"response": {}}})
    assert isinstance(result.error, ConfigError) and "after_llm must return None" in result.text


async def test_a_refusal_goes_along_with_a_results_messages():
    model = Model()
    refused = await PLAIN.run(BAD, in_process=model)
    assert (await PLAIN.run("Next.", history=refused.messages, in_process=model)).status == "done"


async def test_a_spawned_handle_goes_on_after_a_refusal():
    async with AgentRuntime(registry=PLAIN.registry(), in_process=Model()) as rt:
        handle, found = rt.spawn(rt.root, "a"), []
        for prompt in BAD, "Next.":
            rt.wake(handle, prompt)
            found.append((await rt.wait(handle)).status)
    assert found == ["error", "done"]


async def test_a_full_window_in_unknown_words_is_overcome_by_the_next_message():
    window = 100_000

    def model(request):
        if len(json.dumps(request["messages"])) > window:
            raise ProviderError("Zu lang.", status=400)
        return {"content": "word " * 100}

    async with open_conversations(PLAIN, in_process=model) as chats:
        await statuses(chats, *["Go on."] * 20)
        window = 9000
        assert await statuses(chats, "One.", "Two.", "Three.") == ["error", "done", "done"]


def choice(text, reason="stop"):
    usage = {"prompt_tokens": 10, "completion_tokens": len(text)}
    return {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": reason}], "usage": usage}


@pytest.mark.parametrize(
    "nothing",
    [choice(""), {"choices": []}, choice("", "other"), choice("", "length"), choice("", "model_length")],
    ids=["empty", "no choices", "odd reason", "length", "full window"],
)
async def test_a_message_that_never_gets_a_reply_blocks_no_later_one(autojump_clock, nothing):
    sent = []

    def provider(request):
        sent.append(text := request.content.decode())
        return httpx.Response(200, json=nothing if BAD in text else choice("Fine."))

    client = httpx.AsyncClient(transport=httpx.MockTransport(provider))
    async with client, open_conversations(PLAIN, llm=llm(), transport=client) as chats:
        first, bad, *later = await statuses(chats, "Hello.", BAD, "Next.", "More.")
    assert (first, later) == ("done", ["done", "done"]) and bad != "done"
    assert "Hello." in sent[-1] and "left out" in sent[-1]


async def test_empty_replies_that_pass_cost_the_model_no_message():
    model = ScriptedModel(["", "", "Fine."])
    async with open_conversations(PLAIN, in_process=model) as chats:
        assert await statuses(chats, "I am Ann.", "Who am I?") == ["incomplete", "done"]
    assert "I am Ann." in json.dumps(model.requests[-1]["messages"])


async def test_a_window_that_only_an_empty_reply_shows_to_be_full_is_compacted():
    def model(request):
        is_full = len(json.dumps(request["messages"])) > 20_000
        usage = {"prompt_tokens": 5000, "completion_tokens": 0}
        return {"content": "", "finish_reason": "length", "usage": usage} if is_full else {"content": "Fine."}

    async with open_conversations(PLAIN, in_process=model) as chats:
        assert set(await statuses(chats, *["word " * 400] * 25)) == {"done"}
