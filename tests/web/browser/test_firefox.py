"""The console in a stock Firefox, over WebDriver BiDi. Playwright needs commands that only its own build has."""

import itertools
import json
import re
import shutil
import socket
import subprocess
import time

import pytest
import wsproto
from wsproto.events import Request, TextMessage

pytestmark = pytest.mark.slow

PATIENCE = 60  # seconds
ENTER = "\ue007"


class Firefox:
    """One tab, with a real pointer and keyboard."""

    def __init__(self, connection):
        self._connection, self._ids, self.errors = connection, itertools.count(), []
        self._ws = wsproto.WSConnection(wsproto.ConnectionType.CLIENT)
        connection.sendall(self._ws.send(Request("{}:{}".format(*connection.getpeername()), "/session")))
        self._ws.receive_data(connection.recv(65536))
        [_accepted] = self._ws.events()
        self._replies = self._receive()
        self._command("session.new", capabilities={})
        self._command("session.subscribe", events=["log.entryAdded"])
        self._tab = self._command("browsingContext.create", type="tab")["context"]
        self._command("browsingContext.setViewport", context=self._tab, viewport={"width": 1280, "height": 800})

    def _receive(self):
        text = ""
        while data := self._connection.recv(65536):
            self._ws.receive_data(data)
            for event in self._ws.events():
                text += event.data
                if event.message_finished:
                    yield json.loads(text)
                    text = ""

    def _command(self, method, **params):
        command = json.dumps({"id": (id := next(self._ids)), "method": method, "params": params})
        self._connection.sendall(self._ws.send(TextMessage(command)))
        while (reply := next(self._replies)).get("id") != id:
            if reply["params"]["level"] == "error":
                self.errors.append(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]

    def _act(self, kind, *actions):
        self._command(
            "input.performActions", context=self._tab, actions=[{"type": kind, "id": kind, "actions": actions}]
        )

    def goto(self, url):
        self._command("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    def reload(self):
        self._command("browsingContext.reload", context=self._tab, wait="complete")

    def find(self, selector, text=""):
        """Wait for a visible and enabled element with this text or value."""
        script = f"""[...document.querySelectorAll({json.dumps(selector)})].find((each) =>
            each.checkVisibility({{ visibilityProperty: true }}) && each.ariaDisabled !== "true" &&
            (each.value || each.textContent).includes({json.dumps(text)}))"""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            found = self._command(
                "script.evaluate", expression=script, target={"context": self._tab}, awaitPromise=False
            )
            if id := found["result"].get("sharedId"):
                return {"sharedId": id}
            time.sleep(0.1)
        pytest.fail(f"no {selector} with {text!r}")

    def click(self, selector):
        move = {"type": "pointerMove", "x": 0, "y": 0, "origin": {"type": "element", "element": self.find(selector)}}
        self._act("pointer", move, {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0})

    def type(self, selector, text):
        self.click(selector)
        self._act("key", *({"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")))

    def attach(self, path):
        script = {"expression": 'document.querySelector("#picker")', "awaitPromise": False}
        picker = self._command("script.evaluate", target={"context": self._tab}, **script)["result"]
        self._command("input.setFiles", context=self._tab, element={"sharedId": picker["sharedId"]}, files=[str(path)])


@pytest.fixture
def firefox(tmp_path):
    if not (program := shutil.which("firefox-esr")):
        pytest.skip("needs firefox-esr on the PATH")
    (profile := tmp_path / "profile").mkdir()
    command = [program, "--headless", "--profile", profile, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(int(found[1]) for line in process.stderr if (found := re.search(r"ws://\S+:(\d+)", line)))
            with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
                yield Firefox(connection)
        finally:
            process.kill()


def test_a_chat_with_a_file_an_edited_approval_and_a_stop(serve, firefox, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Notes.")
    firefox.goto(serve().address)
    firefox.type("#text", f"pay 4{ENTER}")
    firefox.click("[data-action=edit]")
    firefox.type(".fields label:nth-child(2) textarea", "2")
    firefox.click("[data-action=approve]")
    firefox.find("#chat .reply", "paid")
    assert (tmp_path / "refunds.txt").read_text() == "1 4.02 \n"

    firefox.find("body[data-turn=done]")
    firefox.attach(notes)
    firefox.type("#text", f"hold on{ENTER}")
    firefox.find("#chat", "Attached notes.txt")
    firefox.click("#stop")
    firefox.find("#files", "notes.txt")
    firefox.reload()
    firefox.find("#text", "hold on")
    firefox.find("#files", "notes.txt")
    firefox.find("#chat .step", "edited")
    assert firefox.errors == []
