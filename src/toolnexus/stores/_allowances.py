"""Allowances in a SQL store: what each has spent, and what the model calls in flight have reserved.

A reservation has a lock of its own, of the same kind as a run's. Once nobody holds that lock, its process has died or
lost its connection, with no timeout to choose. The provider may bill the call all the same, so the call is then charged
its estimate. If it was alive after all, it swaps that estimate for its bill when it ends.

A reservation's row has the estimate. What it holds beyond that, as an agent's first call does, is in a second row,
whose holder is the bitwise complement of the lock.
"""

import decimal
import functools
from collections.abc import Sequence
from decimal import Decimal
from typing import Generic, NamedTuple, TypeVar

from .._journal._numbers import LARGEST
from .._util._either_loop import callable_from_asyncio
from .._values._allowance import Books, Claim
from .._values._budget import Estimate
from .._values._errors import StoreError
from .._values._model import EXACT
from ._database import Database
from ._session import Session
from ._tables import Connection, key_of, to_bytes
from ._views import Spend
from ._waiting import PausesThatOutlastACancel

S = TypeVar("S", bound=Session)


class _Reservation(NamedTuple, Generic[S]):
    session: S
    lock: int
    names: list[str]
    estimate: Spend


class AllowanceKeeping(Database[S]):
    @callable_from_asyncio
    async def spent(self, name: str) -> Spend:
        """Return what all runs together have spent of the allowance with this name, or zero if it was never used."""
        key = _key(name)

        def read(db: Connection, _: int) -> Spend:
            calls = {holder: held for holder, held in _held(db, key).items() if holder >= 0}
            lost = calls.keys() - self._owned(db, list(calls)) if calls else ()
            return functools.reduce(_plus, (calls[holder] for holder in lost), _spent(db, name))

        return await self._read_or(Spend(), read, since=2)

    async def _reserve(self, claim: Claim) -> str | _Reservation[S] | None:
        """Return a reservation, or the name of a used-up allowance, or `None` if calls in flight leave no room.

        If it raises, for a cancel or a Ctrl-C too, nothing is reserved.
        """
        session, lock = await self._in_lock_thread("open", lambda: self._new_lock(create=True))
        names = [allowance.name for allowance in claim.allowances]
        outcome: str | Spend | None = None
        try:
            outcome = await self._write(session, functools.partial(_reserve, session, lock, claim), _guards(names))
        finally:
            if not isinstance(outcome, Spend):
                await self._unlock(session, lock)
        return _Reservation(session, lock, names, outcome) if isinstance(outcome, Spend) else outcome

    async def _settle(self, reservation: _Reservation[S], tokens: int, cost_usd: Decimal) -> None:
        """Swap the reservation for what the call really cost, even if cancelled.

        If a cancel ends the wait for another's lock, the call counts as lost, and is charged its estimate.
        """
        session, lock, names, estimate = reservation
        write = functools.partial(_settle, lock, names, estimate, Spend(tokens, cost_usd))

        sleep = PausesThatOutlastACancel().sleep

        def try_again() -> None:
            with self._any_session() as other:
                other.commit([write], _guards(names))

        try:
            await self._write(session, write, _guards(names), sleep)
        except StoreError:  # the call was billed even if the connection is lost
            await self._in_lock_thread("write to", try_again, sleep)
        finally:
            await self._unlock(session, lock)


def _key(name: str) -> bytes:
    return key_of(to_bytes(name, "the name of an allowance"))


def _guards(names: Sequence[str]) -> list[int]:
    return [int.from_bytes(_key(name)[:4], signed=True) for name in names]


def _plus(one: Spend, other: Spend, sign: int = 1) -> Spend:
    return Spend(min(one.tokens + sign * other.tokens, LARGEST), EXACT.fma(sign, other.cost_usd, one.cost_usd))


def _spent(db: Connection, name: str) -> Spend:
    row = db.execute("SELECT tokens, cost_usd FROM toolnexus_allowances WHERE allowance = ?", (_key(name),)).fetchone()
    try:
        return Spend(int(row[0]), Decimal(row[1])) if row else Spend()
    except (TypeError, ValueError, ArithmeticError) as error:
        raise StoreError(f"the allowance {name!r} is damaged: restore the store from a backup") from error


def _held(db: Connection, key: bytes) -> dict[int, Spend]:
    """By holder. Format 2 has a null for a size that was not known."""
    rows = db.execute("SELECT holder, tokens, cost_usd FROM toolnexus_reservations WHERE allowance = ?", (key,))
    return {holder: Spend(tokens or 0, Decimal(usd or 0)) for holder, tokens, usd in rows}


def _books(db: Connection, name: str) -> Books:
    spent, held = _spent(db, name), _held(db, _key(name)).values()
    return Books(spent.tokens, spent.cost_usd, [Estimate(each.tokens, each.cost_usd) for each in held])


def _reserve(session: Session, lock: int, claim: Claim, db: Connection) -> str | Spend | None:
    """Return the estimate that is now reserved, the name of a used-up allowance, or `None` if there is no room."""
    names = [allowance.name for allowance in claim.allowances]
    with decimal.localcontext(EXACT):
        verdict = claim.check([_books(db, name) for name in names])
        if verdict is False:
            for name in names:
                _charge_lost_calls(db, session, name)
            verdict = claim.check([_books(db, name) for name in names])
    if verdict is not True:
        return verdict or None
    most = claim.quote.if_lost(claim.limit)
    estimate = Spend(min(most.tokens, LARGEST), most.usd or Decimal(0))
    for name, hold in zip(names, claim.holds, strict=True):
        margin = _plus(Spend(hold.tokens, hold.usd or Decimal(0)), estimate, -1)
        for holder, held in {lock: estimate, ~lock: margin}.items():
            if holder == lock or held != Spend():
                row = _key(name), holder, held.tokens, str(held.cost_usd)
                db.execute("INSERT INTO toolnexus_reservations VALUES (?, ?, ?, ?)", row)
    return estimate


def _charge_lost_calls(db: Connection, session: Session, name: str) -> None:
    calls = {holder: held for holder, held in _held(db, _key(name)).items() if holder >= 0}
    for lock in calls.keys() - session.living(calls):
        _settle(lock, [name], calls[lock], calls[lock], db)


def _settle(lock: int, names: Sequence[str], estimate: Spend, charged: Spend, db: Connection) -> None:
    for name in names:
        key, spent = _key(name), _plus(_spent(db, name), charged)
        sql = "DELETE FROM toolnexus_reservations WHERE allowance = ? AND holder IN (?, ?)"
        if not db.execute(sql, (key, lock, ~lock)).rowcount:  # the call was taken for lost, and charged
            spent = _plus(spent, estimate, -1)
        db.execute(
            """INSERT INTO toolnexus_allowances VALUES (?, ?, ?, ?)
            ON CONFLICT (allowance) DO UPDATE SET tokens = excluded.tokens, cost_usd = excluded.cost_usd""",
            (key, to_bytes(name, "name"), spent.tokens, str(spent.cost_usd)),
        )
