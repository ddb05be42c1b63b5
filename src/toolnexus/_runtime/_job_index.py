"""The items of a run's jobs, found by key and prompt. They are kept on disk, so that memory does not grow with them.

The tree forgets closed handles, in a restore as in a live run. A job's item comes here as it is forgotten.
"""

import itertools
import sqlite3
from collections.abc import Iterable

import msgspec
import trio

from .._journal._codec import encode_state
from .._journal._state import AgentState, Receipt, digest_of
from .._journal._state_parts import Content, Terms
from .._values._budget import Budget
from .._values._errors import ConfigError
from .._values._model import Message

Key = str | int  # a name that the host gave, or a number that the map did

ROWS_PER_PASS = 500
_TRIES = """
CREATE TABLE tries (
    job TEXT, number INTEGER, id TEXT, prompt TEXT, key, recipe TEXT, closed BLOB, PRIMARY KEY (job, number)
)
"""
_READING = """
CREATE TABLE left_{0} (number INTEGER, prompt TEXT, key, is_stale INTEGER);
CREATE INDEX by_key_{0} ON left_{0} (prompt, key);
CREATE INDEX by_recipe_{0} ON left_{0} (prompt, is_stale, key);
CREATE TABLE names_{0} (name TEXT PRIMARY KEY, place INTEGER) WITHOUT ROWID;
"""


class Try(msgspec.Struct, array_like=True):
    """One attempt at an item: a handle under the map. It has a `receipt` once it has closed."""

    id: str
    key: Key
    terms: Terms | None
    budget: Budget  # the agent's own
    used_own_cap: bool  # and not one that it shares with the other items
    receipt: Receipt | None
    messages: list[Message]
    is_stale: bool = False  # it was asked under another recipe

    @classmethod
    def of(cls, item: AgentState) -> "Try":
        assert item.spawn.key is not None
        receipt = item.receipt() if item.closed else None
        return cls(
            item.id,
            item.spawn.key,
            item.spawn.terms,
            item.budget,
            _used_own_cap(item),
            receipt,
            item.transcript.messages,
        )


def _used_own_cap(item: AgentState) -> bool:
    own = item.budget
    match item.outcome and item.outcome.limit:
        case "maxTokens":
            return (
                own.max_tokens is not None and item.spend.total_tokens + item.spend.estimated_tokens >= own.max_tokens
            )
        case "maxCost":
            return own.max_cost_usd is not None and item.spend.priced_usd + item.spend.estimated_usd >= own.max_cost_usd
        case "maxWallMs":
            return own.max_wall_ms is not None and item.spend.wall_ms >= own.max_wall_ms - 1
    return item.spend.out_of_calls


def soul_mark(soul: str | None) -> str:
    """What stands for the recipe of an item from a format that recorded none."""
    return "soul " + digest_of(soul or "")


class JobIndex:
    def __init__(self) -> None:
        self.db = sqlite3.connect("")  # with no name it is a private file, which is gone when it is closed
        self.db.execute(_TRIES)
        self.readings = itertools.count()

    def close(self) -> None:
        self.db.close()

    def add(self, item: AgentState, *, forgotten: bool = True) -> None:
        assert item.parent is not None
        recipe = item.spawn.terms.recipe if item.spawn.terms else soul_mark(item.transcript.soul)
        closed = encode_state(Try.of(item)) if forgotten else None
        self.db.execute(
            f"INSERT OR {'REPLACE' if forgotten else 'IGNORE'} INTO tries VALUES (?, ?, ?, ?, ?, ?, ?)",
            (
                item.parent.id,
                item.number,
                item.id,
                digest_of(item.transcript.first_prompt),
                item.spawn.key,
                recipe,
                closed,
            ),
        )


class Earlier:
    """What one reading of a job's prompts finds of the job's earlier runs. It gives each item out once."""

    def __init__(self, index: JobIndex) -> None:
        self._index, self._db, number = index, index.db, next(index.readings)
        self._db.executescript(_READING.format(number))
        self._left, self._names, self._by_key = f"left_{number}", f"names_{number}", f"by_key_{number}"
        self._job: AgentState | None = None
        self._open: dict[Key | None, dict[str, AgentState]] = {}  # by key and id: those not given out yet
        self.left = 0  # tries that nobody has taken

    def close(self) -> None:
        self._db.executescript(f"DROP TABLE {self._left}; DROP TABLE {self._names}")

    async def load(self, job: AgentState, recipes: Iterable[str]) -> None:
        """Look up the job's items. Those that were not asked under one of `recipes` are stale."""
        self._job, last = job, job.spawned
        for count, item in enumerate(list(job.children.values()), 1):
            self._index.add(item, forgotten=False)
            if not item.closed:
                self._open.setdefault(item.spawn.key, {})[item.id] = item
            if not count % ROWS_PER_PASS:
                await trio.lowlevel.checkpoint()
        copy = (
            f"INSERT INTO {self._left} SELECT number, prompt, key, recipe NOT IN (SELECT value FROM json_each(?)) "
            "FROM tries WHERE job = ? AND number > ? AND number <= ?"
        )
        wanted = msgspec.json.encode(list(recipes)).decode()
        for after in range(0, last, ROWS_PER_PASS):
            self.left += self._db.execute(copy, (wanted, job.id, after, min(after + ROWS_PER_PASS, last))).rowcount
            await trio.lowlevel.checkpoint()

    def take(self, prompt: Content, key: Key | None) -> list[Try]:
        """The tries of the item with this prompt and key, under any recipe, oldest first.

        With no key, any item of this prompt will do. A name with no answer of its own takes over an unnamed item.
        """
        digest = digest_of(prompt)
        if key is None:
            key = self._first_key(digest, is_stale=False)
            return self._take(digest, self._first_key(digest, is_stale=True) if key is None else key)
        tries = self._take(digest, key)
        if isinstance(key, str) and all(each.is_stale for each in tries):
            for is_stale in (False,) if tries else (False, True):
                if isinstance(unnamed := self._first_key(digest, is_stale), int):
                    return self._take(digest, unnamed) + tries
        return tries

    def _first_key(self, digest: str, is_stale: bool) -> Key | None:
        """Numbers sort before names."""
        sql = f"SELECT min(key) FROM {self._left} WHERE prompt = ? AND is_stale = ?"
        key: Key | None = self._db.execute(sql, (digest, is_stale)).fetchone()[0]
        return key

    def _take(self, digest: str, key: Key | None) -> list[Try]:
        assert self._job is not None
        which = f"FROM {self._left} INDEXED BY {self._by_key} WHERE prompt = ? AND key = ?"
        rows = self._db.execute(f"SELECT number, is_stale {which} ORDER BY number", (digest, key)).fetchall()
        self._db.execute(f"DELETE {which}", (digest, key))
        self.left -= len(rows)
        tries = []
        for number, is_stale in rows:
            sql = "SELECT id, closed FROM tries WHERE job = ? AND number = ?"
            id, closed = self._db.execute(sql, (self._job.id, number)).fetchone()
            tries.append(msgspec.json.decode(closed, type=Try) if closed else Try.of(self._job.children[id]))
            tries[-1].is_stale = bool(is_stale)
            self._open.get(key, {}).pop(id, None)
        return tries

    def take_open(self, key: Key) -> list[AgentState]:
        """The unfinished items of this key that `take` has not given out."""
        return list(self._open.pop(key, {}).values())

    def open_keys(self) -> list[Key | None]:
        return list(self._open)

    def claim(self, name: str, index: int) -> None:
        try:
            self._db.execute(f"INSERT INTO {self._names} VALUES (?, ?)", (name, index))
        except sqlite3.IntegrityError:
            [first] = self._db.execute(f"SELECT place FROM {self._names} WHERE name = ?", (name,)).fetchone()
            raise ConfigError(f"the prompts at index {first} and {index} have the same key, {name!r:.200}") from None
