"""Images and documents: what is refused at once, what each style is sent, and what happens when a provider refuses."""

import base64
import json
import struct
import zlib

import pytest
from support.model_wires import STYLES, Script, answer, failing, llm
from support.official_types import check

from toolnexus import ConfigError, Document, Image, ProviderError, ToolResult, define_tool
from toolnexus._values._media import media_tokens, to_content
from toolnexus.agents import AgentRuntime, agent
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call


def png(width=100, height=100, filler=b""):
    return b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sII", 13, b"IHDR", width, height) + filler


def b64(data):
    return base64.b64encode(data).decode()


PDF = b"%PDF-1.4\n" + b"<< /Type /Page >>\n" * 2 + b"<< /Type /Pages /Count 2 >>\n%%EOF"
GOOD, BAD = Image(png(filler=b"good"), "image/png"), Image(png(filler=b"bad"), "image/png")
PAPER = Document(PDF, "application/pdf")
WAYS = [*STYLES, "in_process"]


@define_tool
async def fetch(what: str):
    """Fetch a picture or a paper."""
    return {"good": ["Here.", GOOD], "bad": BAD, "paper": PAPER, "error": ToolResult("Broke.", True, media=[GOOD])}[
        what
    ]


CLERK = agent("clerk", does="looks", uses={"tools": [fetch]})


class Provider:
    """Makes the given calls, then answers "ok". `refuse(request as JSON)` may give a status and a message."""

    def __init__(self, way, *fetches, refuse=lambda sent: None):
        self.way, self.refuse, self.payloads = way, refuse, []
        self.calls = [(f"call{at}", "fetch", {"what": what}) for at, what in enumerate(fetches)]
        self.options = (
            {"in_process": self.generate}
            if way == "in_process"
            else {"llm": llm(way, retries=0), "transport": Script(self.serve)}
        )

    def serve(self, payload):
        self.payloads.append(payload)
        check(self.way, payload)
        if refusal := self.refuse(json.dumps(payload)):
            return failing(*refusal)
        calls, self.calls = self.calls, []
        return answer(self.way, payload, "ok", calls)

    async def generate(self, request):
        self.payloads.append(request)
        if refusal := self.refuse(json.dumps(request)):
            raise ProviderError(refusal[1], status=refusal[0])
        calls, self.calls = self.calls, []
        return {
            "content": "ok",
            "tool_calls": [{"id": id, "name": name, "arguments": args} for id, name, args in calls],
        }

    def saw(self, medium):
        return [b64(medium.data) in json.dumps(payload) for payload in self.payloads]


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Image(png(), "image/tiff"), "unknown media type 'image/tiff'"),
        (lambda: Image(png(), "image/jpeg"), "not image/jpeg.*look like image/png"),
        (lambda: Image(b"", "image/png"), "there are none"),
        (lambda: Image("r.png", "image/png"), "takes bytes"),
        (lambda: Image(png(filler=bytes(20 * 2**20)), "image/png"), "20 MiB"),
        (lambda: Document(b"<html>", "application/pdf"), "not application/pdf"),
        (lambda: Document(b"\xff\xfe\xfd", "text/plain"), "not text/plain"),
        (lambda: Image.from_path("absent.png"), "no such file"),
        (lambda: Image.from_path(__file__), "are text/plain"),
        (lambda: Image.from_url("file:///etc/passwd"), "http://"),
        (lambda: Image.from_url("data:image/png;base64,!"), "not valid base64"),
        (lambda: to_content(["a", png()]), "bytes in it"),
        (lambda: to_content([]), "empty list"),
    ],
)
def test_a_bad_medium_is_refused_with_the_cause(make, named):
    with pytest.raises(ConfigError, match=named):
        make()


def test_a_files_bytes_tell_its_type_whatever_its_name(tmp_path):
    (path := tmp_path / "photo.jpg").write_bytes(png())
    assert Image.from_path(path).media_type == "image/png"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_becomes_text(encoding, tmp_path):
    (path := tmp_path / "notes.txt").write_text("café", encoding=encoding)
    assert to_content(["Read.", Document.from_path(path)]) == "Read.\n\n[document notes.txt]\ncafé"


@pytest.mark.parametrize(
    ("medium", "tokens"),
    [
        (Image(png(1500, 500, bytes(10**6)), "image/png"), 1000),
        (Image(png(2**31 - 1, 2**31 - 1, bytes(9)), "image/png"), 3278),
        (Image(b"GIF89a" + struct.pack("<HH", 1500, 500), "image/gif"), 1000),
        (
            Image(b"\xff\xd8\xff\xe0\0\4xx\xff\xc0\0\x11\x08" + struct.pack(">HH", 500, 1500) + bytes(10), "image/jpg"),
            1000,
        ),
        (Image(b"RIFF\0\0\0\0WEBPVP8X" + bytes(8) + b"\xdb\x05\0\xf3\x01\0", "image/webp"), 1000),
        (Image(b"\xff\xd8\xff", "image/jpeg"), 1600),
        (Image.from_url("https://example.com/a.png"), 1600),
        (PAPER, 5000),
        (Document(b"%PDF-1.5\n<< /Type /ObjStm >>\nstream\n" + zlib.compress(PDF[9:]), "application/pdf"), 5000),
    ],
    ids=repr,
)
def test_a_medium_is_estimated_by_its_pixels_or_pages(medium, tokens):
    [part] = to_content(medium)
    assert media_tokens(part) == tokens
    del part["tokens"]  # as a hook would write it
    assert media_tokens(part) == tokens


IMAGE_URL, PDF_URL = f"data:image/png;base64,{b64(GOOD.data)}", f"data:application/pdf;base64,{b64(PDF)}"
LINK = "https://example.com/a.png"
CHAT_PARTS = [
    {"type": "text", "text": "Look."},
    {"type": "image_url", "image_url": {"url": IMAGE_URL}},
    {"type": "image_url", "image_url": {"url": LINK}},
    {"type": "file", "file": {"filename": "document.pdf", "file_data": PDF_URL}},
]
PARTS = {
    "openai": CHAT_PARTS,
    "in_process": CHAT_PARTS,
    "anthropic": [
        {"type": "text", "text": "Look."},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": b64(GOOD.data)}},
        {"type": "image", "source": {"type": "url", "url": LINK}},
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": b64(PDF)},
            "cache_control": {"type": "ephemeral"},
        },
    ],
    "openai-responses": [
        {"type": "input_text", "text": "Look."},
        {"type": "input_image", "image_url": IMAGE_URL, "detail": "auto"},
        {"type": "input_image", "image_url": LINK, "detail": "auto"},
        {"type": "input_file", "filename": "document.pdf", "file_data": PDF_URL},
    ],
}


@pytest.mark.parametrize("way", WAYS)
async def test_a_prompts_media_are_sent_in_the_styles_own_shape(way):
    provider = Provider(way)
    assert (await CLERK.run(["Look.", GOOD, Image.from_url(LINK), PAPER], **provider.options)).text == "ok"
    [payload] = provider.payloads
    assert (payload.get("messages") or payload["input"])[-1] == {"role": "user", "content": PARTS[way]}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fetches", [("good", "paper"), ("paper", "error")])
async def test_the_media_of_tool_results_reach_the_model_once(way, fetches):
    provider = Provider(way, *fetches)
    assert (await CLERK.run("go", **provider.options)).text == "ok"
    sent = json.dumps(last := provider.payloads[-1])
    assert (sent.count(b64(GOOD.data)), sent.count(b64(PDF))) == (1, 1) and '"tokens"' not in sent
    if way in ("openai", "in_process"):  # where a tool message takes only text
        assert all(isinstance(m["content"], str) for m in last["messages"] if m["role"] == "tool")
    elif way == "anthropic":
        errors = [block for block in last["messages"][-1]["content"] if block.get("is_error")]
        assert all(isinstance(block["content"], str) for block in errors)


async def test_a_script_keeps_its_place_when_tools_return_media():
    model = ScriptedModel([tool_call("fetch", what="good"), tool_call("fetch", what="paper"), "The end."])
    async with open_endpoint(model) as endpoint:
        for options in {"in_process": model}, {"llm": endpoint.llm}:
            assert (await CLERK.run(["go", GOOD], **options)).text == "The end."
            assert PDF_URL in json.dumps(model.requests[-1])


REFUSALS = [
    (400, "Could not process image"),
    (400, "Bad request"),
    (400, "The model could not fetch the image: 404 Not Found"),
    (404, "No endpoints found that support image input"),
    (500, "image input is not supported"),
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("refusal", REFUSALS)
async def test_after_a_refused_image_the_next_messages_work_and_keep_their_own_images(way, refusal):
    provider = Provider(way, refuse=lambda sent: b64(BAD.data) in sent and refusal)
    async with AgentRuntime(**provider.options) as rt:
        handle = rt.spawn(rt.root, CLERK)
        prompts = ["This?", BAD], ["And this?", GOOD], "Thanks."
        results = [await rt.wait(rt.wake(handle, prompt)) for prompt in prompts]
    assert [result.status for result in results] == ["error", "done", "done"] and refusal[1] in results[0].text
    assert provider.saw(BAD) == [True, False, False] and provider.saw(GOOD) == [False, True, True]
    assert "the provider refused it" in json.dumps(provider.payloads[-1])


@pytest.mark.parametrize("way", WAYS)
async def test_a_tools_refused_image_is_left_out_and_the_turn_goes_on(way):
    provider = Provider(way, "bad", refuse=lambda sent: b64(BAD.data) in sent and REFUSALS[0])
    assert (await CLERK.run(["go", GOOD], **provider.options)).text == "ok"
    assert provider.saw(BAD) == [False, True, False] and provider.saw(GOOD) == [True] * 3


@pytest.mark.parametrize("way", WAYS)
async def test_when_there_are_too_many_images_the_old_ones_go(way):
    provider = Provider(way, "bad", refuse=lambda sent: sent.count(b64(png()[:18])) > 1 and (400, "Too many images"))
    assert (await CLERK.run(["go", GOOD], **provider.options)).text == "ok"
    assert provider.saw(GOOD) == [True, True, False] and provider.saw(BAD) == [False, True, True]


@pytest.mark.parametrize(
    "refusal", [(400, "API key not valid"), (400, "Your credit balance is too low"), (503, "Busy")]
)
async def test_a_failure_with_another_cause_costs_no_image(refusal):
    provider = Provider("openai", "bad", refuse=lambda sent: b64(BAD.data) in sent and refusal)
    assert (await CLERK.run("go", **provider.options)).status == "error"
    assert len(provider.payloads) == 2
