"""Signing in, drafts, and the chat's own controls."""

import pytest
from cli.kit import COMMAND
from playwright.sync_api import expect
from web.browser.kit import PNG, button, row, say

pytestmark = pytest.mark.slow

TWO_CALLERS = """
import socket, uvicorn
from team import clerk
from toolnexus.integrations.web import create_app

names = {"Bearer ann": "ann", "Bearer bob": "bob"}
app = create_app(clerk, authenticate=lambda request: names.get(request.headers.get("authorization")))
listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none")).run([listener])
"""


@pytest.fixture
def address(start, model):
    return start([COMMAND[0], "-c", TWO_CALLERS], model.endpoint).address


@pytest.mark.parametrize("wrong", ["eve", "ann\N{EN DASH}"], ids=ascii)
def test_a_wrong_token_is_called_wrong(address, page, wrong):
    page.goto(f"{address}?token={wrong}")
    expect(page.locator("#sign-in")).to_contain_text("That token is not right")
    page.get_by_label("Token", exact=True).fill("ann")
    button(page, "Continue").click()
    expect(page.locator("#caller")).to_contain_text("Signed in as ann")


def test_an_old_link_does_not_sign_a_tab_out(address, page):
    page.goto(f"{address}?token=ann")
    expect(page.locator("#caller")).to_contain_text("ann")
    page.goto(f"{address}?token=old")
    expect(page.get_by_role("alert")).to_contain_text("You are still signed in as ann")


def test_signing_out_outlasts_a_reload(address, page):
    page.goto(f"{address}?token=ann")
    button(page, "Sign out").click()
    expect(page.locator("#sign-in")).to_be_visible()
    page.reload()
    expect(page.locator("#sign-in")).to_be_visible()


def test_a_second_token_in_the_browser_leaves_the_first_tab_its_caller(address, page):
    page.goto(f"{address}?token=ann")
    expect(page.locator("#caller")).to_contain_text("ann")
    bob = page.context.new_page()
    bob.goto(f"{address}?token=bob")
    expect(bob.locator("#caller")).to_contain_text("bob")
    say(page, "say mine")
    expect(page.locator("#chat .reply")).to_have_text("mine")
    for tab in page, bob:
        tab.reload()
    expect(page.locator("#conversations a")).to_contain_text("say mine")
    expect(bob.locator("#no-conversations")).to_be_visible()


def test_going_back_closes_the_delete_dialog(serve, page):
    page.goto(serve().address)
    for word in "first", "second":
        button(page, "New conversation").click()
        expect(page.locator("#welcome")).to_be_visible()
        say(page, f"say {word}")
        expect(page.locator("#chat .reply")).to_have_text(word)
    button(page, "Delete this conversation").click()
    page.go_back()
    expect(page.locator("#chat .reply")).to_have_text("first")
    expect(page.locator("#confirm")).to_be_hidden()
    expect(page.locator("#conversations a")).to_have_count(2)


def test_a_stopped_message_returns_to_the_box_and_outlasts_a_reload(serve, page, model):
    page.goto(serve().address)
    expect(page.locator("#welcome")).to_be_visible()
    page.locator("#picker").set_input_files({"name": "notes.txt", "mimeType": "text/plain", "buffer": b"Notes."})
    say(page, "hold on")
    expect(row(page, "clerk.1")).to_contain_text("running")
    button(page, "Stop the turn").click()
    expect(page.locator("#files")).to_contain_text("notes.txt")
    page.locator("#picker").set_input_files({"name": "receipt.png", "mimeType": "image/png", "buffer": PNG})
    expect(page.locator("#files img")).to_have_js_property("naturalWidth", 1)
    page.reload()
    expect(page.locator("#files .file")).to_contain_text(["notes.txt", "receipt.png"])
    expect(page.get_by_label("Message", exact=True)).to_have_value("hold on")
    expect(page.locator("#chat .bubble")).to_have_count(0)


def test_no_single_key_stops_the_whole_turn(serve, page, model):
    page.goto(serve().address)
    say(page, "hold on")
    expect(row(page, "clerk.1")).to_contain_text("running")
    for key in "Escape", "t", "Backspace", "Delete":
        page.keyboard.press(key)
    expect(row(page, "clerk.1")).to_be_focused()
    model.release.set()
    expect(page.locator("#chat .reply")).to_have_text("released")


def test_code_is_copied_exactly(serve, page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(serve().address)
    say(page, "say ```py\nif a < b:\n    pass\n```")
    button(page, "Copy the code").click()
    assert page.evaluate("navigator.clipboard.readText()") == "if a < b:\n    pass\n"


def test_a_message_is_edited_and_its_answer_regenerated(serve, page, model):
    page.goto(serve().address)
    for word in "one", "two":
        say(page, f"say {word}")
        expect(page.locator("#chat .reply").last).to_have_text(word)
    button(page, "Edit this message").first.click()
    page.get_by_label("Edited message").fill("say three")
    button(page, "Send again").click()
    expect(page.locator("#chat .reply")).to_have_text(["three"])
    with page.expect_response("**/redo"):
        button(page, "Regenerate the answer").click()
    expect(page.locator("body")).to_have_attribute("data-turn", "done")
    expect(page.locator("#chat .reply")).to_have_text(["three"])
    assert [len(request["messages"]) for request in model.requests] == [1, 3, 1, 1]


def test_a_message_whose_response_was_lost_runs_once_after_a_reload(serve, page, model):
    page.goto(serve().address)
    page.route("**/send", lambda route: (route.fetch(), route.abort()), times=1)
    box = page.get_by_label("Message", exact=True)
    box.fill("say once")
    box.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("could not be reached")
    page.reload()
    expect(box).to_have_value("say once")
    box.press("Enter")
    expect(box).to_have_value("")
    expect(page.locator("#conversations a")).to_have_count(1)
    expect(page.locator("#chat .reply")).to_have_text(["once"])
    assert len(model.requests) == 1


def test_a_message_that_waits_is_cancelled(serve, page, model):
    page.goto(serve().address)
    say(page, "hold on")
    page.locator("#picker").set_input_files({"name": "notes.txt", "mimeType": "text/plain", "buffer": b"Notes."})
    say(page, "say never")
    expect(page.locator("#scheduled")).to_contain_text("say never")
    button(page.locator("#scheduled"), "Cancel").click()
    expect(page.locator("#scheduled")).to_be_hidden()
    model.release.set()
    expect(page.locator("#chat .reply")).to_have_text(["released"])
