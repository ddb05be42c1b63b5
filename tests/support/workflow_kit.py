"""Agents, a model and a store for the tests of workflows."""

import trio

from toolnexus import define_tool
from toolnexus.agents import agent
from toolnexus.stores import StoreError

USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}

writer = agent("writer", does="Writes.", model="writer")
reader = agent("reader", does="Reads.", model="reader")


class Model:
    """Answers `name(prompt)`, on either loop. `fails` has the prompts that it raises for."""

    def __init__(self, fails=(), delays=None):
        self.prompts, self.fails, self.delays = [], set(fails), delays or {}

    async def __call__(self, request):
        prompt = next(message["content"] for message in request["messages"] if message["role"] == "user")
        self.prompts.append(prompt)
        if prompt in self.delays:
            await trio.sleep(self.delays[prompt])
        if prompt in self.fails:
            raise RuntimeError(f"no {prompt}")
        return {"content": f"{request['model']}({prompt})", "usage": USAGE}


class DyingStore:
    """Journals in memory. With `writes_left`, it takes that many more writes, as if the process then died."""

    def __init__(self):
        self.runs, self.writes, self.writes_left = {}, 0, None

    async def open(self, run_id):
        return _Journal(self, self.runs.setdefault(run_id, []))

    def die(self):
        self.writes_left = 0

    def restart(self):
        self.writes_left = None


class _Journal:
    def __init__(self, store, records):
        self._store, self._records = store, records

    async def read(self):
        return list(self._records)

    async def append(self, records, *, status, requests):
        store = self._store
        await trio.lowlevel.checkpoint()
        if store.writes_left == 0:
            raise StoreError("killed")
        if store.writes_left:
            store.writes_left -= 1
        store.writes += 1
        self._records += records

    async def aclose(self):
        pass


def payments(**options):
    """A tool, and the list of what it has paid."""
    paid = []

    async def pay(amount: int) -> int:
        """Pays."""
        paid.append(amount)
        return len(paid)

    return define_tool(pay, **options), paid
