"""The tables, which are the stored format (docs/store-format.md). A change here is a new version.

A new store goes through every version in turn, so it is the same as one that was migrated.
"""

from .._values._errors import StoreError
from ._tables import Connection

VERSION = 3

INDEXED_BYTES = 256  # of a run's id: PostgreSQL indexes no value of more than a few thousand
ID_START = f"substr(run_id, 1, {INDEXED_BYTES})"

_TO_VERSION_1 = (
    """CREATE TABLE toolnexus_runs (
        run {bytes} PRIMARY KEY, run_id {bytes} NOT NULL, status TEXT NOT NULL, batches BIGINT NOT NULL,
        created DOUBLE PRECISION NOT NULL, updated DOUBLE PRECISION NOT NULL)""",
    """CREATE TABLE toolnexus_batches (
        run {bytes} NOT NULL, number BIGINT NOT NULL, body {bytes} NOT NULL, checksum BIGINT NOT NULL,
        PRIMARY KEY (run, number))""",
    """CREATE TABLE toolnexus_requests (
        run {bytes} NOT NULL, id TEXT NOT NULL, opened DOUBLE PRECISION NOT NULL, place BIGINT NOT NULL,
        body {bytes} NOT NULL, checksum BIGINT NOT NULL, PRIMARY KEY (run, id))""",
)

# A process of version 1 checks the version only when it connects, so it may still be at work after a migration.
# What it writes is valid in version 2, and it inserts by position, so it can finish its runs. But it would misread
# newer records. It selects them by name, so the renamed column is what keeps it from loading any run.
#
# It also deletes a run from three tables only. So a snapshot or an entry has its run's `created`, and counts only
# for the run that was created then.
_TO_VERSION_2 = (
    "ALTER TABLE toolnexus_batches RENAME COLUMN checksum TO crc",
    "CREATE INDEX toolnexus_runs_by_age ON toolnexus_runs (created, run)",
    f"CREATE INDEX toolnexus_runs_by_id ON toolnexus_runs ({ID_START})",
    "CREATE INDEX toolnexus_requests_by_age ON toolnexus_requests (opened, run, place)",
    "CREATE INDEX toolnexus_requests_by_id ON toolnexus_requests (id)",
    """CREATE TABLE IF NOT EXISTS toolnexus_snapshots (
        run {bytes} PRIMARY KEY, created DOUBLE PRECISION NOT NULL, number BIGINT NOT NULL, checksum BIGINT NOT NULL,
        body {bytes} NOT NULL)""",
    """CREATE TABLE IF NOT EXISTS toolnexus_entries (
        run {bytes} NOT NULL, entry {bytes} NOT NULL, created DOUBLE PRECISION NOT NULL, checksum BIGINT NOT NULL,
        body {bytes} NOT NULL, PRIMARY KEY (run, entry))""",
    "CREATE TABLE IF NOT EXISTS toolnexus_stops (run {bytes} PRIMARY KEY, asked BIGINT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS toolnexus_media (digest {bytes} PRIMARY KEY, body {bytes} NOT NULL)",
    """CREATE TABLE IF NOT EXISTS toolnexus_media_uses (
        run {bytes} NOT NULL, digest {bytes} NOT NULL, PRIMARY KEY (run, digest))""",
    "CREATE INDEX IF NOT EXISTS toolnexus_media_uses_by_digest ON toolnexus_media_uses (digest)",
    """CREATE TABLE IF NOT EXISTS toolnexus_allowances (
        allowance {bytes} PRIMARY KEY, name {bytes} NOT NULL, tokens BIGINT NOT NULL, cost_usd TEXT NOT NULL)""",
    """CREATE TABLE IF NOT EXISTS toolnexus_reservations (
        allowance {bytes} NOT NULL, holder BIGINT NOT NULL, tokens BIGINT, cost_usd TEXT,
        PRIMARY KEY (allowance, holder))""",
)

# `_mail.py` explains the columns. Mail that needs no more work has no `due`, and so is in none of these indexes.
MAIL = (
    """CREATE TABLE IF NOT EXISTS toolnexus_mail (
        run {bytes} NOT NULL, id {bytes} NOT NULL, run_id {bytes} NOT NULL, message_id {bytes} NOT NULL,
        agent TEXT NOT NULL, kind TEXT NOT NULL, state BIGINT NOT NULL, due DOUBLE PRECISION, number BIGINT NOT NULL,
        needs_setup BIGINT NOT NULL, first_batch BIGINT NOT NULL, deliveries BIGINT NOT NULL, checksum BIGINT NOT NULL,
        body {bytes} NOT NULL, label {bytes}, status TEXT, changed BIGINT, checked BIGINT, PRIMARY KEY (run, id))""",
    "CREATE INDEX IF NOT EXISTS toolnexus_mail_by_due ON toolnexus_mail (agent, due, run) WHERE due IS NOT NULL",
    "CREATE INDEX IF NOT EXISTS toolnexus_mail_by_run ON toolnexus_mail (run, due) WHERE due IS NOT NULL",
    f"CREATE INDEX IF NOT EXISTS toolnexus_mail_by_id ON toolnexus_mail ({ID_START}) WHERE due IS NOT NULL",
    # `_submitted.py` explains these, which have only the mail that has a label.
    "CREATE INDEX IF NOT EXISTS toolnexus_mail_by_change ON toolnexus_mail (label, changed, number)"
    " WHERE label IS NOT NULL",
    "CREATE INDEX IF NOT EXISTS toolnexus_mail_by_status ON toolnexus_mail (label, status, changed, number)"
    " WHERE label IS NOT NULL",
    "CREATE INDEX IF NOT EXISTS toolnexus_mail_to_check ON toolnexus_mail (label, run, checked)"
    " WHERE checked IS NOT NULL",
)

_TO_VERSION_3 = (*MAIL,)

# Those with a column `run`, whose rows go when the run does.
TABLES_OF_A_RUN = tuple(
    f"toolnexus_{name}"
    for name in ("runs", "batches", "requests", "snapshots", "entries", "stops", "media_uses", "mail")
)


def migrate(db: Connection, version: int, bytes_type: str) -> None:
    """Bring the tables from that version, or from nothing if it is 0, to `VERSION`."""
    for statements in (_TO_VERSION_1, _TO_VERSION_2, _TO_VERSION_3)[version:]:
        for statement in statements:
            db.execute(statement.format(bytes=bytes_type))


def checked_version(where: str, version: object) -> int:
    if not (isinstance(version, int) and 1 <= version <= VERSION):
        raise StoreError(
            f"{where} has format version {version}, and this toolnexus reads versions 1 to {VERSION}: "
            "if a newer toolnexus wrote it, upgrade"
        )
    return version
