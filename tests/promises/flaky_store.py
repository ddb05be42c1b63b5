"""One run's journal in memory. Its writes take a few checkpoints, and fail when told to."""

from types import SimpleNamespace

import trio

from toolnexus._journal._codec import decode_request
from toolnexus._values._allowance import InMemory
from toolnexus.stores import OpenRequest, RunLocked, StoreError
from toolnexus.stores._backend import News
from toolnexus.stores._custom import CustomJournal, CustomStore
from toolnexus.stores._mail_table import MemoryMail
from toolnexus.stores._waiting import to_the_end


class FlakyStore(CustomStore):
    """A user's own store, already adapted, so that it can keep allowances too."""

    def __init__(self, checkpoints=lambda: 2, allowances=()):
        super().__init__(SimpleNamespace(open=self.lock))
        self.records = []
        self.requests = set()
        self.status = None
        self.owned = False
        self.busy = False
        self.misused = False  # called twice at once, after a failed write, or by no owner
        self.failing = None  # "lost" or "kept": what becomes of the next write, which raises either way
        self.failed = False  # since it was last opened
        self._checkpoints = checkpoints
        self._books = InMemory(allowances)

    async def lock(self, run_id):
        await self._lag()
        if self.owned:
            raise RunLocked(run_id)
        if self.failed:
            self.on_kill()
        self.owned, self.failing, self.failed = True, None, False
        return self

    def on_kill(self):
        """Called when a new owner follows one whose write failed."""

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

    def _require(self, ability):
        pass

    async def _reserve(self, claims):
        await self._lag()
        return await self._books._reserve(claims)

    async def _settle(self, *charge):
        with trio.CancelScope(shield=True):  # a store settles even if cancelled
            await self._lag()
        await self._books._settle(*charge)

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


class JournalWithEntries(CustomJournal):
    keeps_entries = True
    position = property(lambda self: self._journal.position)

    async def append(self, records, **rest):
        await to_the_end(lambda: self._journal.append(records, **rest))


class FlakyConversation(FlakyStore):
    """The same, with what our own stores have for conversations: snapshots, entries, and word to stop."""

    _reads_need_lock = False

    def __init__(self, note, on_kill, *settings):
        super().__init__(*settings)
        self.note, self.on_kill = note, on_kill
        self.snapshot, self.entries, self.stop_asked = (None, 0), {}, False
        self.position = None
        self.stored_requests = {}
        self._mail_table = MemoryMail  # nothing is submitted
        self.forks = {}

    def _home_of(self, run_id):
        """Any key but "k" is a fork, whose writes never fail."""
        if run_id == "k" or self.forks is None:
            return self
        if run_id not in self.forks:
            self.forks[run_id] = FlakyConversation(self.note, self.on_kill, self._checkpoints)
            self.forks[run_id].forks = None
        return self.forks[run_id]

    async def _take(self, run_id, after=None, entry=None):
        if (home := self._home_of(run_id)) is not self:
            return await home._take(run_id, after, entry)
        await self.lock(run_id)
        self.position, self.stop_asked = len(self.records), False
        continues = after is not None
        snapshot, start = (None, after) if continues else self.snapshot
        if snapshot:
            self.note("from a snapshot")
        return JournalWithEntries(self), News(continues, snapshot, self.records[start:], self.entries.get(entry))

    async def append(self, records, *, snapshot=None, entries=None, wake=None, **rest):
        before = len(self.records)
        try:
            await super().append(records, **rest)
        finally:
            if len(self.records) > before:
                self.entries |= entries or {}
                self.stored_requests |= rest["requests"]
                self.snapshot = (snapshot, len(self.records)) if snapshot else self.snapshot
        self.position = len(self.records)

    async def _requests(self, key, prefix):
        stored = self._home_of(key).stored_requests
        return [OpenRequest(key, decode_request(data)) for data in stored.values() if data]

    async def _peek(self, run_id, entry=None):
        snapshot, start = self.snapshot
        return News(False, snapshot, self.records[start:], self.entries.get(entry))

    async def _entry(self, run_id, key):
        return self.entries.get(key)

    async def _records(self, run_id):
        return list(self._home_of(run_id).records)

    async def _ask_to_stop(self, run_id):
        self.stop_asked = self.owned

    async def _asked_to_stop(self, journals):
        asked, self.stop_asked = self.stop_asked, False
        return journals if asked else []
