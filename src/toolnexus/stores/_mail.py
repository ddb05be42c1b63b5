"""The SQL of the mailbox: one row for each message that was submitted to a conversation.

    WAITING -> STARTED -> ENDED         a worker that has the conversation's lock takes these steps
                  \\-> STOPPING -> ENDED     somebody has cancelled it, and the worker has yet to notice
    WAITING -> CANCELLED
    STARTED -> WAITING                  its worker could not begin it

`due` is when a worker has to look at the row: to run it, or once it has ended, to deliver its result. After that it is
null, which takes the row out of every index but the primary key. The row stays, without its content, so that the same
id is not taken for a new message. A rewind deletes it, and a later row with that id has another `number`.

Every write has its conversation's guard, so two writes to the mail of one conversation never overlap.
"""

import time
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from .._journal._codec import decode_request
from .._journal._state import Outcome, Receipt
from .._journal._state_parts import Content, StoredAllowance
from .._values._errors import ConfigError, InboxFull, ToolnexusError, UnknownRequest
from .._values._inbox import InboxItem
from .._values._results import Answer, top_agent_of
from ._tables import Connection, Run, key_of, to_bytes

WAITING, STARTED, STOPPING, ENDED, CANCELLED = range(5)

# A message or an answer was due when it was submitted. A timer is the host's for later, and a reminder the model's.
# A wake is the time at which a parked turn can go on by itself. A conversation has at most one, and its id is "".
Kind = Literal["message", "answer", "timer", "reminder", "wake"]
SCHEDULED = ("timer", "reminder")
UNFINISHED = ("running", "pending")
MAX_SCHEDULED, MAX_REMINDERS = 1000, 20


class Body(msgspec.Struct, omit_defaults=True):
    """What no query looks at. Mail with no prompt, item or answer tells a parked turn to go on."""

    prompt: Content | None = None
    item: InboxItem | None = None
    answer: Answer | None = None
    cron: str | None = None
    timezone: str | None = None
    digest: str = ""  # of the prompt, item or answer
    is_message: bool = False  # it has a prompt or an item, and the journal knows it by its id
    checked_for: str | None = None  # the agent whose checks it has passed
    refusal: Outcome | None = None  # of a check, in place of the prompt
    must_deliver: bool = False  # its sender had an `on_result`
    allowances: tuple[StoredAllowance, ...] = ()  # they bind its turn, as well as those from `setup`
    needs_deps: bool = False
    is_reminder: bool = False  # the model has set it
    replaces: str | None = None  # the id of the message to rewind first
    label: str | None = None  # under which it is listed
    # Once it has ended:
    outcome: Outcome | None = None  # if no turn ran
    receipt: Receipt | None = None
    joined: str | None = None  # the mail whose turn took this answer, and so has its result
    last_batch: int = 0  # of its turn, in the journal


class Mail(msgspec.Struct):
    key: str
    id: str
    agent: str
    kind: Kind
    due: float | None
    needs_setup: bool  # only a replica with `setup` or `deps` may run it
    body: Body
    state: int = WAITING
    number: int = 0  # it orders the mail of a conversation that is due at the same time
    first_batch: int = 0  # how long the journal was when it started
    deliveries: int = 0  # tries after the first

    @property
    def recurs(self) -> bool:
        """Whether it does not run itself, but adds a message each time that it is due."""
        return self.kind == "wake" or self.body.cron is not None


class Due(NamedTuple):
    """A row that a worker should look at. `(due, run)` is its place in the order of all rows."""

    due: float
    run: bytes
    key: str
    id: str
    kind: Kind
    state: int
    number: int


class Wake(NamedTuple):
    """When a conversation's parked turn can go on by itself, if ever, and what a replica needs to run it."""

    due: float | None
    agent: str
    needs_setup: bool


class Worker(NamedTuple):
    """What decides which rows are for a worker."""

    agent: str
    has_setup: bool
    delivers: bool


COLUMNS = "run_id, message_id, agent, kind, due, needs_setup, body, state, number, first_batch, deliveries, checksum"
_OPEN = f"run = ? AND due IS NOT NULL AND state < {ENDED}"
_NEXT = f"""FROM toolnexus_mail WHERE {_OPEN} AND agent = ? AND (state > {WAITING} OR due <= ?)
    ORDER BY state DESC, kind = 'wake', due, number LIMIT 1"""
_THIS = "run = ? AND id = ?"
_decode_body = msgspec.json.Decoder(Body).decode


def guard_of(key: str) -> int:
    return int.from_bytes(Run(key).key[:4], signed=True)


def label_key(label: str) -> bytes:
    return key_of(to_bytes(label, "label"))


def _place(key: str, id: str) -> tuple[bytes, bytes]:
    return key_of(to_bytes(key, "a key")), key_of(to_bytes(id, "message_id"))


def text(stored: bytes) -> str:
    return str(stored, "utf-8", "surrogatepass")


def _stored_body(key: str, id: str, body: Body) -> tuple[bytes, int]:
    encoded = msgspec.json.encode(body)
    return encoded, Run(key).checksum(ascii(id), encoded)


def from_row(row: Sequence[Any]) -> Mail:
    """Damaged mail gets an outcome in place of its content, so it ends with an error and holds up no other mail."""
    key, id, agent, kind, due, needs_setup, stored, state, number, first_batch, deliveries, checksum = row
    key, id = text(key), text(id)
    if isinstance(stored, bytes) and checksum == Run(key).checksum(ascii(id), stored):
        body = _decode_body(stored)
    else:
        body = Body(outcome=Outcome("error", f"the message {id!r} is damaged in the store", error="StoreError"))
    return Mail(key, id, agent, kind, due, bool(needs_setup), body, state, number, first_batch, deliveries)


def get(key: str, id: str, db: Connection) -> Mail | None:
    row = db.execute(f"SELECT {COLUMNS} FROM toolnexus_mail WHERE {_THIS}", _place(key, id)).fetchone()
    return from_row(row) if row else None


def add(mail: Mail, inbox_cap: int, is_known_request: bool, db: Connection) -> ToolnexusError | None:
    """Store the mail, unless it is a repeat. A refusal is returned, since to raise it would undo the others' writes."""
    earlier, now = get(mail.key, mail.id, db), time.time()
    run, id = _place(mail.key, mail.id)
    answer = mail.body.answer
    asker = None if answer is None else mail.agent if is_known_request else _asker(run, answer.id, mail.agent, db)
    if asker not in (None, mail.agent):  # the row would keep the request's id from the agent that can carry it out
        return UnknownRequest(f"{mail.key!r} is a run of {asker!r}, not of {mail.agent!r}: answer through that agent")
    is_wanted = asker is not None
    if earlier and not (_replaces(mail, earlier) or (is_wanted and _answers_instead(mail, earlier))):
        return None if earlier.body.digest == mail.body.digest else _clash(mail)
    if answer and not is_wanted:
        return UnknownRequest(f"{mail.key!r} has no open request {answer.id!r}")
    due, scheduled, reminders, latest, number = db.execute(
        f"""SELECT count(*) FILTER (WHERE state = {WAITING} AND kind <> 'wake' AND (kind = 'message' OR due <= ?)),
            count(*) FILTER (WHERE state = {WAITING} AND kind IN {SCHEDULED}),
            count(*) FILTER (WHERE state = {WAITING} AND kind = 'reminder'),
            max(due) FILTER (WHERE kind IN ('message', 'answer')), max(number)
        FROM toolnexus_mail WHERE {_OPEN} AND id <> ?""",
        (now, run, id),
    ).fetchone()
    if mail.kind == "message" and due >= max(inbox_cap, 1):
        return InboxFull(f"{mail.key!r} has {due} messages waiting: wait for one, or raise inbox_cap")
    if mail.kind in SCHEDULED and scheduled >= MAX_SCHEDULED:
        return InboxFull(f"{mail.key!r} has {scheduled:,} scheduled messages, which is the most: cancel one")
    if mail.kind == "reminder" and reminders >= MAX_REMINDERS:
        return InboxFull(f"there are {reminders} reminders already, which is the most: cancel one")
    mail.number = max((number or 0) + 1, int(now * 1e6))
    if mail.kind not in SCHEDULED:
        mail.due = max(now, latest or 0)  # so that it stays behind the mail of a replica whose clock is ahead
    elif earlier and earlier.state == WAITING and mail.body.cron and _has_same_times(mail.body, earlier.body):
        mail.due = earlier.due  # a time that was missed while the service was down still fires
    put(mail, db)
    _list_as(mail, "queued", db)
    return None


def _list_as(mail: Mail, status: str, db: Connection, checked: int | None = None) -> None:
    if mail.body.label is not None:
        sql = f"UPDATE toolnexus_mail SET label = ?, status = ?, changed = ?, checked = ? WHERE {_THIS}"
        db.execute(
            sql, (label_key(mail.body.label), status, int(time.time() * 1e6), checked, *_place(mail.key, mail.id))
        )


def relist(key: str, id: str, status: str, at: float, batches: int, db: Connection) -> None:
    """The turn of mail that had ended as `pending` has this status, when its journal has so many batches."""
    db.execute(
        f"""UPDATE toolnexus_mail SET changed = CASE WHEN status = ? THEN changed ELSE ? END, status = ?, checked = ?
        WHERE {_THIS} AND checked <= ?""",
        (status, int(at * 1e6), status, batches if status in UNFINISHED else None, *_place(key, id), batches),
    )


def listed_status(status: str, has_requests: bool) -> str:
    return "running" if status == "pending" and not has_requests else "interrupted" if status == "closed" else status


def _replaces(mail: Mail, earlier: Mail) -> bool:
    return mail.kind in SCHEDULED and earlier.kind in SCHEDULED and earlier.state in (WAITING, CANCELLED)


def _answers_instead(mail: Mail, earlier: Mail) -> bool:
    """An answer has its request's id. One that is set for later, was cancelled or has failed must not keep that id."""
    is_out_of_the_way = earlier.state >= ENDED or (earlier.state == WAITING and earlier.kind in SCHEDULED)
    is_named_so = mail.body.answer is not None and mail.id == mail.body.answer.id
    return is_named_so and is_out_of_the_way and not earlier.body.is_message


def _has_same_times(one: Body, other: Body) -> bool:
    return (one.cron, one.timezone) == (other.cron, other.timezone)


def _clash(mail: Mail) -> ToolnexusError:
    if mail.body.answer and mail.id == mail.body.answer.id:
        return UnknownRequest(f"the request {mail.id!r} of {mail.key!r} has been given another answer")
    return ConfigError(f"{mail.key!r} has another message with the id {mail.id!r}: give each message its own id")


def _asker(run: bytes, id: str, if_damaged: str, db: Connection) -> str | None:
    """The top agent of the run, if that has this open request."""
    sql = "SELECT body FROM toolnexus_requests WHERE run = ? AND id = ?"
    if not id.isprintable() or (row := db.execute(sql, (run, id)).fetchone()) is None:  # no database takes every text
        return None
    try:
        return top_agent_of(decode_request(row[0]))
    except (TypeError, ValueError, AttributeError, RecursionError):  # the journal has the request too
        return if_damaged


def put(mail: Mail, db: Connection) -> None:
    body, checksum = _stored_body(mail.key, mail.id, mail.body)
    names = to_bytes(mail.key, "a key"), to_bytes(mail.id, "message_id"), mail.agent, mail.kind
    progress = mail.state, mail.number, mail.first_batch, mail.deliveries
    db.execute(
        f"""INSERT INTO toolnexus_mail (run, id, {COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (run, id) DO UPDATE SET agent = excluded.agent, kind = excluded.kind, due = excluded.due,
            needs_setup = excluded.needs_setup, body = excluded.body, state = excluded.state,
            number = excluded.number, deliveries = excluded.deliveries, checksum = excluded.checksum""",
        (*_place(mail.key, mail.id), *names, mail.due, int(mail.needs_setup), body, *progress, checksum),
    )


def set_wake(key: str, wake: Wake, db: Connection) -> None:
    if wake.due is None:
        db.execute(f"DELETE FROM toolnexus_mail WHERE {_THIS}", _place(key, ""))
    else:
        put(Mail(key, "", wake.agent, "wake", wake.due, wake.needs_setup, Body()), db)


def next_of(key: str, agent: str, db: Connection) -> Mail | None:
    """The conversation's mail that has started, or else that which has been due the longest."""
    run = Run(key).key
    sql = f"SELECT {COLUMNS} FROM toolnexus_mail WHERE run = ? AND id = (SELECT id {_NEXT})"
    row = db.execute(sql, (run, run, agent, time.time())).fetchone()
    return from_row(row) if row else None


def start_next(key: str, id: str, worker: Worker, first_batch: int, db: Connection) -> Mail | None:
    """Return the next mail as it was, if it is for this worker. If it has this id and runs just once, it starts."""
    mail = next_of(key, worker.agent, db)
    if mail is None or (mail.needs_setup and not worker.has_setup and mail.state != STOPPING):
        return None
    if mail.id == id and mail.state == WAITING and not mail.recurs:
        _start(mail, first_batch, db)
    return mail


def start_answer(key: str, id: str, first_batch: int, db: Connection) -> Mail | None:
    """Start an answer ahead of its turn in the queue. Return `None` if it no longer waits."""
    mail = get(key, id, db)
    if mail is None or mail.state != WAITING:
        return None
    _start(mail, first_batch, db)
    return mail


def _start(mail: Mail, first_batch: int, db: Connection) -> None:
    mail.first_batch = first_batch
    sql = f"UPDATE toolnexus_mail SET state = {STARTED}, first_batch = ? WHERE {_THIS}"
    db.execute(sql, (first_batch, *_place(mail.key, mail.id)))
    _list_as(mail, "running", db)


def put_back(mail: Mail, db: Connection) -> None:
    """Mail that has started, and of which the journal knows nothing, waits again."""
    sql = f"UPDATE toolnexus_mail SET state = {WAITING} WHERE {_THIS} AND state = {STARTED}"
    if db.execute(sql, _place(mail.key, mail.id)).rowcount:
        _list_as(mail, "queued", db)


def fire(schedule: Mail, firing: Mail | None, next_due: float | None, db: Connection) -> None:
    """Add one message for a schedule or a wake, and move that on, unless it was replaced or cancelled meanwhile."""
    unchanged = f"{_THIS} AND state = {WAITING} AND due = ? AND number = ?"
    parameters = *_place(schedule.key, schedule.id), schedule.due, schedule.number
    if next_due is None:
        moved = db.execute(f"DELETE FROM toolnexus_mail WHERE {unchanged}", parameters)
    else:
        moved = db.execute(f"UPDATE toolnexus_mail SET due = ? WHERE {unchanged}", (next_due, *parameters))
    if moved.rowcount and firing and not get(firing.key, firing.id, db):
        put(firing, db)
        _list_as(firing, "queued", db)


def end(mail: Mail, db: Connection) -> str | None:
    """Store how the mail has ended, and when to deliver that. Return the id of the conversation's next due mail."""
    run, id = _place(mail.key, mail.id)
    ended = db.execute(
        f"""UPDATE toolnexus_mail SET state = {ENDED}, due = ?, body = ?, checksum = ?
        WHERE {_THIS} AND state < {ENDED}""",
        (mail.due, *_stored_body(mail.key, mail.id, mail.body), run, id),
    )
    receipt = mail.body.receipt
    if ended.rowcount and (outcome := receipt.outcome if receipt else mail.body.outcome):
        status = listed_status(outcome.status, bool(receipt and receipt.requests))
        _list_as(mail, status, db, mail.body.last_batch if status in UNFINISHED else None)
    row = db.execute(f"SELECT message_id {_NEXT}", (run, mail.agent, time.time())).fetchone()
    return text(row[0]) if row else None


def cancel(key: str, id: str, db: Connection) -> int | None:
    """Return the state in which that leaves the mail: `CANCELLED` or `STOPPING`. `None` if it is unknown or over."""
    mail = get(key, id, db)
    if mail is None or mail.state >= ENDED:
        return None
    if mail.state == WAITING:
        mail.state, mail.due = CANCELLED, None
        _list_as(mail, "interrupted", db)
        mail.body = Body(digest=mail.body.digest, is_message=mail.body.is_message, outcome=Outcome("interrupted"))
    else:  # as the newest due row, it is in its worker's next look
        mail.state, mail.due = STOPPING, time.time()
    put(mail, db)
    return mail.state


def take_delivery(key: str, id: str, number: int, until: float, db: Connection) -> Mail | None:
    """Keep other replicas from delivering this result before `until`. Return `None` if one of them was quicker."""
    sql = f"UPDATE toolnexus_mail SET due = ?, deliveries = deliveries + 1 WHERE {_THIS} AND number = ? AND due <= ?"
    return get(key, id, db) if db.execute(sql, (until, *_place(key, id), number, time.time())).rowcount else None


def deliver_at(key: str, id: str, number: int, due: float | None, db: Connection) -> None:
    """`None` says that the result has been delivered."""
    sql = f"UPDATE toolnexus_mail SET due = ? WHERE {_THIS} AND number = ? AND due IS NOT NULL"
    db.execute(sql, (due, *_place(key, id), number))


def due(worker: Worker, until: float, after: tuple[float, bytes] | None, limit: int, db: Connection) -> list[Due]:
    """The rows that are due by `until`: the oldest ones after a place, or with no place the newest ones."""
    sql = "SELECT due, run, run_id, message_id, kind, state, number FROM toolnexus_mail WHERE agent = ? AND due <= ?"
    if not worker.has_setup:
        sql += f" AND (needs_setup = 0 OR state >= {STOPPING})"
    if not worker.delivers:
        sql += f" AND state < {ENDED}"
    sql += " AND (due, run) > (?, ?) ORDER BY due, run" if after else " ORDER BY due DESC, run DESC"
    rows = db.execute(f"{sql} LIMIT {limit}", (worker.agent, until, *(after or ()))).fetchall()
    return [Due(at, run, text(key), text(id), *rest) for at, run, key, id, *rest in rows]


def reminders(key: str, db: Connection) -> list[Mail]:
    sql = f"SELECT {COLUMNS} FROM toolnexus_mail WHERE {_OPEN} AND kind = 'reminder' AND state = {WAITING} ORDER BY due"
    return [from_row(row) for row in db.execute(sql, (Run(key).key,))]


def has_any(db: Connection) -> bool:
    return db.execute("SELECT 1 FROM toolnexus_mail WHERE due IS NOT NULL LIMIT 1").fetchone() is not None


def count_open(db: Connection) -> int:
    return int(db.execute("SELECT count(*) FROM toolnexus_mail WHERE due IS NOT NULL").fetchone()[0])


def delete_messages(key: str, ids: Sequence[str], db: Connection) -> None:
    """Those that still wait stay, since they have yet to come to the conversation."""
    for id in ids:
        db.execute(f"DELETE FROM toolnexus_mail WHERE {_THIS} AND state > {WAITING}", _place(key, id))


def delete(key: str, db: Connection) -> None:
    db.execute("DELETE FROM toolnexus_mail WHERE run = ?", (Run(key).key,))
