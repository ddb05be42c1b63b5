import dataclasses
import datetime
import json
import math
from pathlib import Path
from types import MappingProxyType

import pydantic
import pytest
from stores.kit import write

from toolnexus import Answer, Request, ToolResult, define_tool, pending
from toolnexus._journal._codec import encode, encode_request
from toolnexus._journal._records import Answered, Asked, Closed, Finished, Record, Rewrote
from toolnexus.agents import AgentRuntime, Budget, InboxItem, agent
from toolnexus.models import LLM
from toolnexus.stores import SqliteStore

SECRETIVE = LLM(model="m", api_key="hunter2", base_url="http://a:hunter2@model.test", headers={"x": "hunter2"})
CIRCLE = []
CIRCLE += [CIRCLE, CIRCLE]


@dataclasses.dataclass
class Box:
    content: object


class Text(str):
    pass


class Form(pydantic.BaseModel):
    amount: int = 1
    key: pydantic.SecretStr = pydantic.SecretStr("hunter2")
    pin: str = pydantic.Field("hunter2", repr=False)


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ({(1, 2): 3, None: 4, True: 5, 6: 7}, {"[1,2]": 3, "null": 4, "true": 5, "6": 7}),
        (CIRCLE, "<list that could not be stored: RecursionError>"),
        (Box({datetime.date(2020, 1, 2)}), {"content": ["2020-01-02"]}),
        ({"\udc80": range(2)}, {"\\udc80": "range(0, 2)"}),
        (Form(), {"amount": 1, "key": "SecretStr('**********')"}),
        (MappingProxyType({"file": Path("a/b")}), {"file": "a/b"}),
        ([math.nan, math.inf, "a\0b", Text("as it is"), b"hi"], [None, None, "a\0b", "as it is", "aGk="]),
        pytest.param([10**4299, -(10**4299), 16**5000], [10**4299, str(-(10**4299)), "0x1" + "0" * 5000], id="huge"),
        pytest.param({16**5000: 1, ("\udc80",): 2}, {"0x1" + "0" * 5000: 1, '["\\\\udc80"]': 2}, id="odd keys"),
    ],
)
def test_any_metadata_is_stored_with_its_neighbours(value, stored):
    line = encode("root", Finished(0, ToolResult("", metadata={"value": value, "other": 1})))
    assert json.loads(line)[2]["result"]["metadata"] == {"value": stored, "other": 1}


def test_a_models_key_is_in_no_request_or_answer():
    request = Request(data=[SECRETIVE])
    answer = Answer("id", True, Box(SECRETIVE))
    for line in (encode_request(request), encode("root", Asked(0, request)), encode("root", Answered(answer))):
        assert b"hunter2" not in line and b'"model":"m"' in line


async def test_a_run_with_awkward_metadata_ends_is_restored_and_stores_no_key(tmp_path):
    tool = define_tool(lambda: ToolResult("x", metadata={"llm": SECRETIVE, (1, 2): CIRCLE}), name="t")
    replies = [{"content": "ok"}, {"tool_calls": [{"name": "t", "arguments": {}}]}]
    options = {"in_process": lambda request: replies.pop(), "store": SqliteStore(tmp_path / "db"), "run_id": "r"}
    for _ in range(2):
        assert (await agent("a", does="x", uses={"tools": [tool]}).run("go", **options)).text == "ok"
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.iterdir())


ODD_TEXTS = {"surrogate": "a\udc80", "nul": "a\0b", "subclass": Text("a")}
ODD_NUMBERS = {"past 64 bits": 2**70, "past a float": 10**400, "past printing": 10**5000}
ODD_VALUES = {**ODD_TEXTS, **ODD_NUMBERS, "past reading": -(10**4299), "nan": math.nan}


async def park_and_resume(store, text="a", number=1, value=None):
    """A run with these in every place that takes them, which a new runtime carries on."""

    def ask(ctx):
        if ctx.answer:
            return ToolResult(text, metadata={text: value})
        return pending(kind=text, prompt=text, url=text, data=value)

    def generate(request):
        if request["messages"][-1]["role"] == "tool":
            return {"content": text}
        calls = [{"id": text, "name": "ask"}, {"name": text}]
        return {"content": text, "tool_calls": calls, "usage": {"prompt_tokens": number}}

    clerk = agent("clerk", does="asks", uses={"tools": [define_tool(ask)]})
    options = {"registry": clerk.registry(), "in_process": generate, "store": store, "run_id": text}
    async with AgentRuntime(**options) as rt:
        handle = rt.spawn(rt.root, "clerk", budget=Budget(max_tool_calls=number + 9))
        rt.post(handle, InboxItem(from_=text, channel=text, text=text))
        rt.wake(handle, text)
        assert (await rt.wait(handle)).status == "pending"
    [found] = await store.pending()
    async with AgentRuntime(**options) as rt:
        assert (await rt.resume(Answer(found.request.id, True, value, text))).status == "done"
    assert [(info.run_id, info.status) for info in await store.runs()] == [(text, "done")]
    return found.request, (await store.read(text)).handles[0]


@pytest.mark.parametrize("text", ODD_TEXTS.values(), ids=ODD_TEXTS)
async def test_odd_text_in_any_place_is_stored(store, text):
    request, handle = await park_and_resume(store, text=text)
    stored = text.replace("\udc80", "\\udc80")
    assert (request.kind, request.prompt, request.url, handle.prompt, handle.text) == (stored,) * 5


@pytest.mark.parametrize("number", ODD_NUMBERS.values(), ids=ODD_NUMBERS)
async def test_a_huge_cap_or_count_is_stored_as_a_huge_number(store, number):
    _, handle = await park_and_resume(store, number=number)
    assert handle.total_tokens >= 2**63 - 1


@pytest.mark.parametrize("value", ODD_VALUES.values(), ids=ODD_VALUES)
async def test_an_odd_value_in_any_place_is_stored(store, value):
    _, handle = await park_and_resume(store, value=value)
    assert handle.text == "a"


def test_odd_values_in_a_message_are_stored():
    line = encode("root", Rewrote([(0, 1), {"role": "user", "\udc80": [Text("a"), 16**5000, 2**70]}]))
    assert json.loads(line)[2]["parts"] == [[0, 1], {"role": "user", "\\udc80": ["a", hex(16**5000), 2**70]}]


def test_a_request_that_expired_infinitely_long_ago_stays_expired():
    assert json.loads(encode_request(Request(expires_at=-math.inf)))["expires_at"] == 0


def test_a_record_that_could_not_be_read_back_is_refused():
    with pytest.raises(ValueError, match="Expected `str`"):
        encode("root", Closed(reason=5))


async def test_numbers_that_the_first_release_wrote_and_could_not_read_are_read(store):
    digits = str(-(10**4299))
    request = f'{{"id":"r","prompt":"\\"{digits}","data":{{"n":{digits},"m":{10**400}}}}}'
    call = '{"id":"c","function":{"name":"ask","arguments":"{}"}}'
    records = [
        f'[1,"root",{{"type":"spawned","name":"a","kind":"spawned","budget":{{"max_wall_ms":{10**400}}}}}]',
        '[1,"root/a.1",{"type":"woken","prompt":"go"}]',
        '[1,"root/a.1",{"type":"began"}]',
        f'[1,"root/a.1",{{"type":"replied","message":{{"role":"assistant","tool_calls":[{call}]}}}}]',
        f'[1,"root/a.1",{{"type":"asked","call":0,"request":{request}}}]',
    ]
    await write(store, "a", [record.encode() for record in records], requests={"r": request.encode()})
    [found], [handle] = await store.pending(), (await store.read("a")).handles
    assert handle.requests == (found.request,)
    assert (found.request.prompt, found.request.data) == (f'"{digits}', {"n": digits, "m": 10**400})


def test_the_manual_lists_every_record_with_its_fields():
    manual = (Path(__file__).parents[2] / "docs/store-format.md").read_text(encoding="utf-8")
    for kind in Record.__subclasses__():
        fields = ", ".join(f"`{name}`" for name in kind.__struct_fields__)
        assert f"`{kind.__struct_config__.tag}`{f' ({fields})' if fields else ''}" in manual
