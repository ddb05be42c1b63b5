"""The console's main paths."""

import base64
import signal
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from cli.kit import COMMAND, environment
from playwright.sync_api import expect
from web.browser.kit import PNG, button, row, say

pytestmark = pytest.mark.slow

HOSTILE = """<script>window.ran = 1</script><img src="/pixel" onerror="window.ran = 1"> "'><b id="injected">x</b>
[link](javascript:window.ran=1) ![image](/pixel)"""
MOUNTED = """
import socket, fastapi, uvicorn
from team import clerk
from toolnexus.integrations.web import create_app

host = fastapi.FastAPI()
host.mount("/tools/agent", create_app(clerk))
listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}/tools/agent", flush=True)
uvicorn.Server(uvicorn.Config(host, log_level="warning", ws="none")).run([listener])
"""


def test_chat_attach_approve_and_delete(serve, page, model, tmp_path):
    page.goto(serve("--max-tokens", "90000").address)
    expect(page.locator("#welcome")).to_contain_text("helps customers")
    assert "token" not in page.url

    say(page, "say **bold** and `code`")
    expect(page.locator("#chat strong")).to_have_text("bold")
    expect(page.locator("#meters")).to_contain_text("Tokens15of 90,000")
    expect(page.locator("#conversations a")).to_contain_text("say **bold**")

    page.locator("#picker").set_input_files({"name": "receipt.png", "mimeType": "image/png", "buffer": PNG})
    expect(page.locator("#files")).to_contain_text("receipt.png")
    say(page, "look")
    expect(page.locator("#chat")).to_contain_text("I see text, image_url")
    expect(page.locator("#chat img")).to_have_js_property("naturalWidth", 1)
    assert base64.b64encode(PNG).decode() in model.requests[-1]["messages"][-1]["content"][1]["image_url"]["url"]

    say(page, "refund broken")
    expect(page.locator(".request .arguments")).to_contain_text(f"order{2**53 + 1}amount500")
    button(page, "Edit").click()
    page.get_by_label("amount").fill("12,50")
    button(page, "Approve").click()
    expect(page.get_by_role("alert")).to_contain_text("amount must be JSON")
    page.get_by_label("amount").fill("12.50")
    button(page, "Approve").dblclick()
    expect(page.locator("#chat .reply").last).to_contain_text("paid")

    say(page, "refund again")
    page.get_by_label("Reason").fill("once is enough")
    page.keyboard.press("Enter")
    expect(page.locator("#chat .reply").last).to_contain_text("declined: once is enough")
    assert (tmp_path / "refunds.txt").read_text() == f"{2**53 + 1} 12.5 broken\n"

    say(page, "fail")
    expect(page.locator("#chat .notice")).to_contain_text("the model is out of order")
    button(page, "Delete this conversation").click()
    button(page, "Delete").click()
    expect(page.locator("#welcome")).to_be_visible()
    expect(page.locator("#no-conversations")).to_be_visible()


def test_reload_in_mid_turn_stop_one_child_and_use_the_keyboard(serve, page, model):
    page.goto(serve().address)
    say(page, "delegate say quick, hold, hold")
    expect(row(page, "reader.1")).to_contain_text("done")
    page.get_by_label("Message", exact=True).fill("a draft")
    page.reload()
    expect(page.locator("#tally")).to_have_text("3 running1 done")
    expect(page.get_by_label("Message", exact=True)).to_have_value("a draft")

    button(page, "Stop reader.3").click()
    expect(row(page, "reader.3")).to_contain_text("interrupted")
    expect(row(page, "reader.2")).to_contain_text("running")
    for key in "t", "ArrowDown", "Enter":
        page.keyboard.press(key)
    expect(page.locator("#detail .reply")).to_have_text("quick")
    page.keyboard.press("Escape")
    expect(row(page, "reader.1")).to_be_focused()
    model.release.set()
    expect(page.locator("#chat .reply")).to_contain_text("3 results: released / [interrupted]")
    assert len(model.requests) == 5

    model.release.clear()
    say(page, "delegate hold")
    expect(row(page, "reader.4")).to_contain_text("running")
    page.keyboard.press("Control+.")
    expect(page.locator("#tally")).to_have_text("2 interrupted")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda how: how.name)
def test_a_turn_goes_on_after_a_restart_of_the_server(serve, page, model, how):
    first = serve("--grace-ms", "0")
    page.goto(first.address)
    say(page, "say before")
    expect(page.locator("#meters")).to_contain_text("Tokens15")
    say(page, "delegate hold")
    expect(row(page, "reader.1")).to_contain_text("running")
    first.send_signal(how)
    first.wait()
    expect(page.locator("#offline")).to_be_visible()

    model.release.set()
    second = serve("--port", str(urlsplit(first.address).port))
    page.get_by_label("Token", exact=True).fill(second.address)
    button(page, "Continue").click()
    expect(page.locator("#chat .reply")).to_have_text(["before", "1 results: released"])
    expect(page.locator("#chat .bubble")).to_have_text(["say before", "delegate hold"])
    expect(page.locator("#offline")).to_be_hidden()


def test_html_and_script_stay_text_on_the_console_and_in_the_file(serve, page, tmp_path):
    def assert_inert():
        assert page.evaluate("window.ran") is None
        assert page.locator("#injected, a[href^=javascript], [onerror], body script").count() == 0

    page.goto(serve().address)
    say(page, f"delegate say {HOSTILE}")
    expect(page.locator("#chat .reply")).to_contain_text("1 results")
    say(page, f"refund {HOSTILE}")
    expect(page.locator(".request .arguments")).to_contain_text(HOSTILE)
    expect(page.locator("#chat .reply").last).to_contain_text("<script>window.ran = 1</script>")
    button(page, "Edit").click()
    expect(page.get_by_label("note")).to_have_value(HOSTILE)
    page.get_by_label("Earlier messages too").check()
    row(page, "reader.1").click()
    expect(page.locator("#detail .bubble")).to_contain_text(HOSTILE)
    assert_inert()

    key = f"local/{urlsplit(page.url).fragment}"
    show = [*COMMAND, "show", key, "--store", "toolnexus.sqlite", "--html", "run.html"]
    subprocess.run(show, cwd=tmp_path, env=environment(), check=True)
    page.goto(Path(tmp_path, "run.html").as_uri())
    expect(page.locator(".request .arguments")).to_contain_text(HOSTILE)
    expect(page.locator(".lane i").first).to_be_visible()
    assert_inert()


def test_a_thousand_children_on_a_phone_with_the_app_mounted(start, page, model):
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(start([COMMAND[0], "-c", MOUNTED], model.endpoint).address)
    say(page, "many 1000")
    page.get_by_role("button", name="Agents").click()
    expect(page.locator("#tally")).to_have_text("2 running999 done")
    button(page, "2 running").click()
    expect(page.locator(".row:visible")).to_have_count(2)
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    button(page, "Stop reader.1000").click()
    button(page, "Chat").click()
    expect(page.locator("#chat .reply")).to_contain_text("1000 results")
    expect(page.locator("#chat .step")).to_have_count(8)


def test_the_demo_answers_with_no_key_and_saves_after_an_approval(start, page, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/roses.md").write_text("Roses are pruned in February.\n")
    page.goto(start([*COMMAND, "demo", "--web", "--dir", "notes", "When are roses pruned?"]).address)
    expect(page.locator("#welcome")).to_contain_text("No language model is used")
    button(page, "Send").click()
    expect(page.locator("#chat blockquote")).to_have_text("Roses are pruned in February.")
    expect(page.locator("#tally")).to_have_text("2 done")
    say(page, "save that")
    button(page, "Approve").click()
    expect(page.locator("#chat .reply").last).to_contain_text("wrote answer.md")
    assert "pruned in February" in (tmp_path / "notes/answer.md").read_text()


def test_a_reload_before_the_token_is_checked_still_signs_in(serve, page):
    page.route("**/caller", lambda route: route.abort())
    page.goto(serve().address)
    expect(page.locator("#offline")).not_to_have_attribute("hidden", "")
    page.unroute("**/caller")
    page.reload()
    expect(page.locator("#caller")).to_contain_text("Signed in as local")
