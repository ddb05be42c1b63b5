import base64
import struct

import pytest
from support.mcp_fixtures import opened, scripted

from toolnexus import Document, Image, ToolResult, builtin_tools, define_tool
from toolnexus.agents import agent
from toolnexus.testing import ScriptedModel, tool_call

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 600, 500) + bytes(100)
PDF = b"%PDF-1.4\n1 0 obj << /Type /Page >> endobj\n"
IMAGE, DOCUMENT = Image(PNG, "image/png"), Document(PDF, "application/pdf")


def bytes_in(parts):
    urls = (part.get("image_url", {}).get("url") or part.get("file", {}).get("file_data") for part in parts or ())
    return [base64.b64decode(url.partition(",")[2]) for url in urls if url]


@pytest.mark.parametrize(
    ("value", "output", "media"),
    [
        (IMAGE, "[image]", [PNG]),
        (["The chart:", IMAGE, DOCUMENT], "The chart:", [PNG, PDF]),
        (("Before", IMAGE, {"n": 1}, DOCUMENT), 'Before\n[image 1]\n{"n":1}\n[document 2]', [PNG, PDF]),
        (Document(b"plain", "text/plain"), "[document]\nplain", []),
        (ToolResult("Here.", media=[IMAGE]), "Here.", [PNG]),
        (["only", "text"], '["only","text"]', []),
    ],
)
async def test_a_tool_may_return_media(value, output, media):
    result = await define_tool(lambda: value, name="show").execute({})
    assert (result.output, bytes_in(result.media), result.is_error) == (output, media, False)


async def test_the_model_sees_what_read_found(tmp_path):
    files = {"a.png": PNG, "no-suffix": PNG, "b.PDF": PDF, "notes.md": b"A PDF starts with %PDF-1.4"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    model = ScriptedModel([[tool_call("read", path=name) for name in files], "Seen."])
    await agent("a", does="reads", uses={"tools": builtin_tools(tmp_path)}).run("Look.", in_process=model)
    contents = [message["content"] for message in model.requests[1]["messages"]]
    assert [data for parts in contents if isinstance(parts, list) for data in bytes_in(parts)] == [PNG, PNG, PDF]
    assert "A PDF starts with %PDF-1.4" in contents


@pytest.mark.parametrize(
    ("name", "data", "size", "cause"),
    [
        ("a.png", b"<html>", 6, "not image/png"),
        ("a.pdf", b"<html>", 6, "not application/pdf"),
        ("a.png", PNG, 21 << 20, "20 MiB"),
    ],
    ids=["no image", "no PDF", "too large"],
)
async def test_read_says_why_a_file_cannot_be_shown(tmp_path, name, data, size, cause):
    with (tmp_path / name).open("wb") as file:
        file.write(data)
        file.truncate(size)
    result = await builtin_tools(tmp_path, ["read"])[0].execute({"path": name})
    assert result.is_error and cause in result.output and not result.media


async def test_mcp_results_carry_media_and_bad_bytes_are_an_error(tmp_path):
    def image(data):
        return {"type": "image", "mimeType": "image/png", "data": base64.encodebytes(data).decode()}

    text = {"type": "text", "text": "Saved."}
    pdf = {"uri": "file:///a.pdf", "mimeType": "application/pdf", "blob": base64.b64encode(PDF).decode()}
    async with opened(s=scripted(tmp_path / "log")) as toolkit:
        good, bad = [
            await toolkit.execute("s_echo", {"reply": {"content": content}})
            for content in ([text, image(PNG), {"type": "resource", "resource": pdf}], [text, image(PDF)])
        ]
    assert (good.output, bytes_in(good.media), good.is_error) == ("Saved.", [PNG, PDF], False)
    assert bad.is_error and not bad.media and bad.output.startswith("Saved.") and "not image/png" in bad.output
