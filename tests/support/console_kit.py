"""The console's event stream, read as its script reads it."""

import base64
import contextlib
import json
from html.parser import HTMLParser

import trio


class Markup(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [attrs[attribute] for _, attrs in self.tags if attribute in attrs]


class Page:
    def __init__(self):
        self._order, self._html, self._changed = {}, {}, trio.lowlevel.ParkingLot()
        self.event, self.fragments_sent = {}, 0
        self.received = ""

    def take(self, event):
        self.event = event
        self.received += json.dumps(event)
        self._changed.unpark_all()
        for region, change in self.event["regions"].items():
            self._html.setdefault(region, {}).update(change["html"])
            self._order[region] = change.get("order", self._order.get(region))
            self.fragments_sent += len(change["html"])

    def __getitem__(self, region):
        return Markup("\n".join(self._html[region][key] for key in self._order.get(region, ())))

    async def until(self, status=None, **texts):
        """Read on until the conversation has this status, and each named region has its text. Or give a function."""
        is_so = status if callable(status) else lambda: status in (None, self.event["status"])
        try:
            while not (is_so() and all(text in self[name].text for name, text in texts.items())):
                await self._changed.park()
        except BaseException as error:
            error.add_note(
                f"the page has {self.event['status']!r} and { {name: self[name].text for name in self._order} }"
            )
            raise

    def agents(self):
        rows = (attrs for _, attrs in self["tree"].tags if "data-agent" in attrs)
        return {row["data-agent"].removeprefix("root/"): row["data-status"] for row in rows}

    def steps(self):
        return [attrs["data-status"] for tag, attrs in self["chat"].tags if tag == "details" and "data-status" in attrs]

    def requests(self):
        return self["requests"].values("data-request")


@contextlib.asynccontextmanager
async def watching(client, conversation="a", **query):
    async def read(task_status):
        async with client.stream("GET", "/console/events", params={"conversation": conversation, **query}) as response:
            async for line in response.raise_for_status().aiter_lines():
                if line.startswith("data: "):
                    is_first = not page.event
                    page.take(json.loads(line[6:]))
                    if is_first:
                        task_status.started()

    page = Page()
    async with trio.open_nursery() as nursery:
        await nursery.start(read)
        yield page
        nursery.cancel_scope.cancel()


def file(name, data):
    return {"name": name, "data": base64.b64encode(data).decode()}


async def act(client, verb, conversation="a", *, expect=(200, 202), **fields):
    """Post an action, and give the text of its error, if any."""
    response = await client.post(f"/console/{verb}", json={"conversation": conversation, **fields})
    assert response.status_code in (expect if isinstance(expect, tuple) else [expect]), response.text
    return response.json().get("error")
