"""Under random turns, a page that has followed the events shows what a new page reads from the store.

The new page is on another replica, which has seen no event.
"""

import contextlib
import os
import random
import time
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect
from support.postgres_kit import server_url
from web.browser.kit import button, row, say

pytestmark = pytest.mark.slow

STEPS = 12
MESSAGES = [
    "say hello",
    "pay 5",
    "pay 5 6",
    "fail",
    "delegate say a, fail",
    "delegate pay 7, say b",
    "delegate hold, say c",
    "delegate hold, pay 8",
]
SHOWN = """() => {
  const all = (selector, read) => [...document.querySelectorAll(selector)].map(read);
  return {
    status: document.querySelector("#status").textContent,
    chat: all("#chat > *", (each) => [each.dataset.status, each.textContent]),
    scheduled: all("#scheduled > *", (each) => each.textContent),
    cards: all("form.request", (each) => each.dataset.request).sort(),
    meters: all("#meters > *", (each) => each.textContent),
    tree: all("#tree .row", ({ dataset }) => [dataset.agent, dataset.status]),
    spent: all("#tree .spent", (each) => each.textContent),
  };
}"""


def agreed(live, fresh):
    """What both pages show, once that is the same and has stood for a moment."""
    deadline, last = time.monotonic() + 30, None
    while (shown := live.evaluate(SHOWN)) != fresh.evaluate(SHOWN) or shown != last:
        if time.monotonic() > deadline:
            assert shown == fresh.evaluate(SHOWN)
        last = shown
        live.wait_for_timeout(400)
    return shown


def act(page, shown, choose):
    """Do one of the things that the page now offers."""
    if shown["status"] == "working":
        holding = [id.rpartition("/")[2] for id, status in shown["tree"][1:] if status == "running"]
        if holding and choose([True, False]):
            button(page, f"Stop {holding[0]}").click()
            return expect(row(page, holding[0])).not_to_contain_text("running")
        return page.keyboard.press("Control+.")
    action = choose(["say", "Approve", "Decline", "Edit"]) if shown["cards"] else "say"
    if action == "say":
        return say(page, choose(MESSAGES))
    card = page.locator(f'[data-request="{page.locator("form.request").first.get_attribute("data-request")}"]')
    button(card, action).click()
    if action == "Edit":
        card.get_by_label("amount").fill("12.5")
        button(card, "Approve").click()
    expect(card).to_have_count(0)


@pytest.mark.parametrize(("kind", "seed"), [("sqlite", 1), ("sqlite", 2), ("postgres", 3)])
def test_a_live_page_and_a_reloaded_one_agree(serve, page, kind, seed):
    choose = random.Random(os.environ.get("TOOLNEXUS_TEST_SEED", seed)).choice
    with server_url() if kind == "postgres" else contextlib.nullcontext("chats.db") as store:
        flags = "--store", store, "--max-tokens", "90000"
        first, second = (serve(*flags, TOOLNEXUS_SERVE_TOKEN="ann").address for _ in range(2))
        page.goto(f"{first}?token=ann")
        say(page, choose(MESSAGES))
        fresh = page.context.new_page()
        fresh.goto(f"{second}?token=ann#{urlsplit(page.url).fragment}")
        for _ in range(STEPS):
            expect(page.locator("#tree .row").first).to_be_visible()
            fresh.reload()
            act(page, agreed(page, fresh), choose)
        page.keyboard.press("Control+.")
        button(page, "Delete this conversation").click()
        button(page, "Delete").click()
        expect(page.locator("#welcome")).to_be_visible()
