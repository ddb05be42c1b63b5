"""A browser, and the real command for it to talk to. A script error or a foreign request fails a test."""

import contextlib
import queue
import re
import shutil
import subprocess
import threading

import pytest
import trio
from cli.kit import COMMAND, environment
from playwright import sync_api as playwright
from playwright.sync_api import expect
from web.browser.kit import TEAM, Model

from toolnexus.testing import open_endpoint

PATIENCE_MS = 60_000


@pytest.fixture
def model():
    model, started = Model(), queue.Queue()

    async def run():
        async with open_endpoint(model) as model.endpoint:
            started.put((trio.lowlevel.current_trio_token(), stop := trio.Event()))
            await stop.wait()

    thread = threading.Thread(target=trio.run, args=[run])
    thread.start()
    token, stop = started.get()
    yield model
    token.run_sync_soon(stop.set)
    thread.join()


@pytest.fixture
def start(tmp_path):
    """Start a server in a process, and give that with its `address`."""
    (tmp_path / "team.py").write_text(TEAM)

    def start(command, endpoint=None, **env):
        process = subprocess.Popen(
            command, cwd=tmp_path, env=environment(endpoint, **env), stdout=subprocess.PIPE, text=True
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        process.address = next(found[0] for line in process.stdout if (found := re.search(r"http://\S+", line)))
        return process

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def serve(start, model):
    def serve(*flags, **env):
        return start([*COMMAND, "serve", "team:clerk", "--port", "0", *flags], model.endpoint, **env)

    return serve


@pytest.fixture
def page():
    """A browser for each test, since Playwright keeps an asyncio loop running in this thread while it is open."""
    faults = []
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])
        context = browser.new_context(viewport={"width": 1280, "height": 800})
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        ours = re.compile(r"(blob:)?http://127\.0\.0\.1:\d+(?!\d|/pixel)|file:|data:")
        page.on("request", lambda request: ours.match(request.url) or faults.append(request.url))
        yield page
        browser.close()
    assert faults == []
