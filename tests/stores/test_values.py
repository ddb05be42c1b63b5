import dataclasses
import datetime
import json
from pathlib import Path
from types import MappingProxyType

import pydantic
import pytest

from toolnexus import Answer, Request, ToolResult, define_tool
from toolnexus._base._records import Answered, Asked, Finished
from toolnexus.agents import agent
from toolnexus.models import LLM
from toolnexus.stores import SqliteStore
from toolnexus.stores._codec import encode, encode_request

SECRETIVE = LLM(model="m", api_key="hunter2", base_url="http://a:hunter2@model.test", headers={"x": "hunter2"})
CIRCLE = []
CIRCLE += [CIRCLE, CIRCLE]


@dataclasses.dataclass
class Box:
    content: object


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
