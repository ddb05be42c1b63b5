"""The rendering that the console and `show --html` share."""

import json

import attrs
import pytest
from support.console_kit import Markup

from toolnexus import Image, Request, define_tool
from toolnexus.agents import AgentRuntime, agent
from toolnexus.integrations._html import render_document
from toolnexus.integrations._html._markup import MAX_MARKDOWN_CHARS, markdown
from toolnexus.integrations._html._requests import edited, request_card
from toolnexus.integrations._html._tree import axis
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, tool_call

SCRIPT = "\"'><script>alert(1)</script><img src=x onerror=alert(1)>"


def assert_inert(page):
    assert not [tag for tag, found in page.tags if tag in ("script", "img", "iframe", "link", "svg") or "src" in found]
    assert not [name for _, found in page.tags for name in found if name.startswith("on")]
    assert all(address.startswith(("https://", "#")) for address in page.values("href"))


@pytest.mark.parametrize(
    "text",
    [
        SCRIPT,
        f"```{SCRIPT}\n{SCRIPT}\n```",
        "[a](javascript:alert(1)) [b](JaVa&#115;cript:alert(1)) <javascript:alert(1)> [c](data:text/html,x)",
        "[relative](console/delete) [scheme](//example.com) [file](file:///etc/passwd)",
        "![pixel](https://example.com/?secret) ![inline](data:image/png;base64,AAAA) ![<b>](x)",
        '[a](https://example.com/" onclick="x "t\\" onclick=\\"x")',
        f"| {SCRIPT} |\n|:-:|\n| b |",
    ],
)
def test_markdown_can_neither_run_nor_fetch_anything(text):
    page = Markup(markdown(text))
    assert_inert(page)
    assert page.values("style") == [] and page.text.strip()


def test_markdown_has_lists_tables_code_and_links():
    page = Markup(markdown("- **a**\n\n| b |\n|--:|\n| `c` |\n\n[d](https://example.com/?x=1&y=2)"))
    assert {"ul", "strong", "table", "code"} <= {tag for tag, _ in page.tags}
    assert page.values("href") == ["https://example.com/?x=1&y=2"] and page.values("data-align") == ["right"] * 2


@pytest.mark.parametrize(
    "start",
    ["a" * MAX_MARKDOWN_CHARS, "![a](" * 3000, "> " * 30, "|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 200],
    ids=["long", "brackets", "deep", "cells"],
)
def test_a_reply_past_a_limit_is_shown_whole_as_plain_text(start):
    assert Markup(markdown(f"{start}**end**")).text == f"{start}**end**"


def test_a_reference_cannot_multiply_a_reply():
    text = f"[a]: https://example.com/{'x' * 1000}\n\n{'[a] ' * 1000}"
    assert len(markdown(text)) < 2 * len(text)


def test_a_card_shows_every_character_that_is_to_be_approved():
    args = {SCRIPT: "rm\u200b -rf\u202e /\r\ud800", "id": 2**70, "empty": "", "nested": {"note": "\u2066é"}}
    card = Markup(request_card(Request(id="r", tool=SCRIPT, args=args, url="javascript:x", expires_at=1e30), live=True))
    assert_inert(card)
    for shown in SCRIPT, "rmU+200B -rfU+202E /U+000DU+D800", str(2**70), 'empty""', '{"note": "U+2066é"}':
        assert shown in card.text


@pytest.mark.parametrize("hidden", ["\ufe0f", "\U000e0100", "\u034f", "\u3164", "\u200b"], ids=ascii)
def test_a_blank_character_is_marked_on_the_card_and_spelled_out_in_its_box(hidden):
    card = Markup(request_card(Request(id="r", tool="pay", args={"to": f"ann{hidden}"}), live=True))
    [(name, box)] = map(json.loads, card.values("data-field"))
    assert f"annU+{ord(hidden):04X}" in card.text and box.isascii()
    assert edited(name, f"ann{hidden}", box.replace("ann", "bob")) == f"bob{hidden}"


@pytest.mark.parametrize("text", ["a\r\nb\r\n", "a\nb\n", "a\r\nb\n", "a\rb"], ids=ascii)
def test_an_edit_keeps_the_line_ends(text):
    card = Markup(request_card(Request(id="r", tool="write", args={"content": text}), live=True))
    [(name, box)] = map(json.loads, card.values("data-field"))
    assert "\r" not in box and edited(name, text, box.replace("b", "c")) == text.replace("b", "c")


def test_a_link_shows_where_it_leads():
    text = Markup(markdown("[shop.example](https://other.example/x) <https://plain.example>")).text
    assert text.strip() == "shop.example (https://other.example/x) https://plain.example"


@pytest.mark.parametrize(
    ("worked", "labels"),
    [(0, "0 1 ms 2 ms 3 ms 4 ms"), (5, "0 1.5 s 3 s 4.5 s 6 s"), (1000, "0 5 min 10 min 15 min 20 min")],
)
def test_the_timeline_has_round_steps(worked, labels):
    length, html = axis(worked)
    assert length >= worked and Markup(html.replace("</span>", " ")).text.strip() == labels


async def test_a_stored_run_is_one_file_in_which_foreign_text_stays_text(tmp_path):
    echo = define_tool(lambda text: text, name="echo", input_schema={"type": "object"})
    helper = agent("helper", does="helps", soul=SCRIPT, model="helper", uses={"tools": [echo]})
    lead = agent("lead", does="leads", model="lead", team=[helper])
    script = {"lead": [tool_call("task", agent="helper", prompt=SCRIPT), "**bold** \x1b"]}
    script["helper"] = [[tool_call("echo", text=SCRIPT), tool_call(SCRIPT)], RuntimeError(SCRIPT)]
    async with SqliteStore(tmp_path / "runs.db") as store:
        prompt = [SCRIPT, Image.from_url("https://example.com/a.png")]
        await lead.run(prompt, in_process=ScriptedModel(script), store=store, run_id=SCRIPT)
        page = Markup(render_document(await store.read(SCRIPT)))
    assert_inert(page)
    assert page.text.count(SCRIPT) >= 8 and r"bold \x1b" in page.text and "The turn failed." in page.text
    assert [title.split(",")[0] for title in page.values("title") if title.startswith(("turn", "task"))] == [
        "turn: done",
        "task: error",
        "turn: error",
    ]


async def test_the_timeline_leaves_out_the_time_in_which_nothing_ran(tmp_path):
    talker = agent("talker", does="talks")
    async with SqliteStore(tmp_path / "runs.db") as store:
        options = {"in_process": ScriptedModel(["a", "b"]), "store": store, "run_id": "r"}
        async with AgentRuntime(registry=talker.registry(), **options) as runtime:
            handle = runtime.spawn(runtime.root, "talker")
            for prompt in "one", "two":
                await runtime.wait(runtime.wake(handle, prompt))
        run = await store.read("r")
    first, second = run.handles[0].spans
    day = 86_400
    spans = (
        attrs.evolve(first, end=first.start + 2),
        attrs.evolve(second, start=first.start + day, end=first.start + day + 1),
    )
    run = attrs.evolve(run, handles=(attrs.evolve(run.handles[0], spans=spans),), updated=spans[1].end)
    bars = [found["style"] for tag, found in Markup(render_document(run)).tags if tag == "i"]
    assert bars == ["--start:0.0;--end:2.0", "--start:2.0;--end:3.0"]
