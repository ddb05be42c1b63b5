"""A click approves what the user saw, and nothing that they typed is lost without a word."""

import pytest
from playwright.sync_api import expect
from web.browser.kit import button, say

pytestmark = pytest.mark.slow

# Clicks the first Approve as a pointer would, in the frame in which the other card has gone.
CLICK_AS_IT_MOVES = """() => new MutationObserver((_, observer) => {
  if (document.querySelectorAll("form.request").length !== 1) return;
  observer.disconnect();
  document.querySelector("[data-action=approve]").dispatchEvent(new MouseEvent("click", { bubbles: true, detail: 1 }));
  document.body.dataset.clicked = "yes";
}).observe(document.querySelector("#requests"), { childList: true })"""


def second_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


def test_a_card_that_has_just_moved_takes_no_click(serve, page, tmp_path):
    page.goto(serve().address)
    say(page, "pay 40 9000")
    expect(button(page, "Approve").last).to_be_enabled()
    page.evaluate(CLICK_AS_IT_MOVES)
    button(page, "Decline").first.click()
    expect(page.locator("body")).to_have_attribute("data-clicked", "yes")
    expect(page.locator(".request")).to_be_focused()
    button(page, "Decline").click()
    expect(page.locator("#chat .reply")).to_contain_text("2 results")
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    assert not (tmp_path / "refunds.txt").exists()


def test_approving_all_stops_at_a_reason_to_decline(serve, page):
    page.goto(serve().address)
    say(page, "pay 40 9000")
    page.get_by_label("Reason").last.fill("too much")
    button(page, "Approve these 2").click()
    expect(page.get_by_role("alert")).to_contain_text("Nothing was approved")
    expect(page.locator(".request")).to_have_count(2)


def test_an_edit_that_another_tab_overtakes_is_told(serve, page):
    page.goto(serve().address)
    say(page, "pay 40")
    button(page, "Edit").click()
    page.get_by_label("amount").fill("12.5")
    button(second_tab(page), "Approve").click()
    page.bring_to_front()
    expect(page.get_by_role("alert")).to_contain_text("What you typed was not sent: amount: 12.5")


def test_a_phone_shows_the_status_the_open_request_and_the_tools_name(serve, page):
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(serve().address)
    say(page, f"refund {'a long note ' * 300}")
    expect(page.locator("#status")).to_have_text("waits for you")
    expect(page.locator("#asking")).to_have_text("1")
    for part in page.locator("#status"), page.locator(".request header b"), button(page, "Approve"):
        expect(part).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == 375
