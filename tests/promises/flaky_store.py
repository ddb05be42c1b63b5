"""One run's journal in memory. Its writes take a few checkpoints, and fail when told to."""

import trio

from toolnexus.stores import RunLocked, StoreError


class FlakyStore:
    def __init__(self, checkpoints=lambda: 2):
        self.records = []
        self.requests = set()
        self.status = None
        self.owned = False
        self.busy = False
        self.misused = False  # called twice at once, after a failed write, or by no owner
        self.failing = None  # "lost" or "kept": what becomes of the next write, which raises either way
        self.failed = False  # since it was last opened
        self._checkpoints = checkpoints

    async def open(self, run_id):
        await self._lag()
        if self.owned:
            raise RunLocked(run_id)
        self.owned, self.failing, self.failed = True, None, False
        return self

    async def read(self):
        await self._take_turn()
        return list(self.records)

    async def append(self, records, *, status, requests):
        self.misused |= self.failed
        await self._take_turn()
        if self.failing != "lost":
            self.records += records
            self.status = status
            self.requests = {id for id in self.requests | requests.keys() if requests.get(id, True)}
        if self.failing:
            self.failed = True
            raise StoreError("the disk is full")

    async def aclose(self):
        await self._take_turn()
        self.owned = False

    async def _take_turn(self):
        self.misused |= self.busy or not self.owned
        self.busy = True
        try:
            await self._lag()
        finally:
            self.busy = False

    async def _lag(self):
        for _ in range(self._checkpoints()):
            await trio.lowlevel.checkpoint()
