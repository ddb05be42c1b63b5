"""Going back to a message in the console, and showing who has spoken."""

import pytest
from support.console_kit import act, file, watching

pytestmark = pytest.mark.parametrize("options", [{}, {"store": None}], ids=["stored", "in-memory"])


async def chat(client, page, *texts, **fields):
    for text in texts:
        replies = page["chat"].values("class").count("reply")
        await act(client, "send", text=text, **fields)
        await page.until(lambda n=replies: page["chat"].values("class").count("reply") > n)
        await page.until("done")


async def test_an_edit_keeps_its_files_and_replaces_what_followed(serve, options, model):
    async with serve(**options) as ann, watching(ann) as page:
        await chat(ann, page, "one")
        await chat(ann, page, "two", files=[file("a.txt", b"notes")])
        await chat(ann, page, "three")
        await act(ann, "redo", mark=page["chat"].values("data-mark")[1], text="edited")
        await page.until("done", chat="You said edited")
        assert "two" not in page["chat"].text and "three" not in page["chat"].text
    assert model.heard() == ["one", "edited\n\n[document a.txt, 5 characters]\nnotes"]


async def test_regenerate_tells_equal_messages_apart(serve, options, model):
    async with serve(**options) as ann, watching(ann) as page:
        await chat(ann, page, "same", "same", "same")
        await act(ann, "redo", mark=page["chat"].values("data-mark")[0], later=1)
        await page.until(lambda: page["chat"].text.count("You said same") == 2 and len(model.requests) == 4)
    assert model.heard() == ["same", "same"]


async def test_a_refused_edit_changes_nothing(serve, options, model):
    async with serve(**options) as ann, watching(ann) as page:
        await chat(ann, page, "one")
        [mark] = page["chat"].values("data-mark")
        assert "empty" in await act(ann, "redo", mark=mark, text=" ", expect=400)
        assert "too long" in await act(ann, "redo", mark=mark, text="x" * 10_000_001, expect=400)
        assert "no longer" in await act(ann, "redo", mark=mark, later=1, expect=400)
        await act(ann, "send", text="wait")
        assert "running" in await act(ann, "redo", mark=mark, expect=409)
        await model.waiting.wait()
        model.release.set()
    assert model.heard() == ["one", "wait"]


async def test_an_appended_message_has_its_author(serve, options):
    async with serve(**options) as ann, watching(ann) as page:
        await chat(ann, page, "hello")
        await ann.app._service.chats.append("ann/a", "I have refunded it.", role="assistant", author="<sam>")
        await page.until(chat="<sam>I have refunded it.")
        assert page["chat"].values("class").count("author") == 1
