"""A team file's `[[schedules]]`, which `toolnexus serve` puts in its store."""

import hashlib
from collections.abc import Sequence
from typing import Any

import attrs

from ... import ConfigError
from ...agents import Agent, open_conversations
from ...stores import Store
from ._values import as_string, as_table

ID_PREFIX = "team-file-"  # tells the file's schedules from those that a program or a model has set
PAGE = 1000


@attrs.frozen
class Schedule:
    key: str
    cron: str
    prompt: str
    timezone: str | None
    where: str = attrs.field(repr=False)  # in the file, for an error

    @property
    def message_id(self) -> str:
        return ID_PREFIX + hashlib.sha256(ascii(self).encode()).hexdigest()[:8]


def as_schedule(value: Any, where: str) -> Schedule:
    table = {name: as_string(each) for name, each in as_table(value, ("key", "cron", "timezone", "prompt")).items()}
    for name, example in ("key", "ops/digest"), ("cron", "0 8 * * 1-5"), ("prompt", "Sum up."):
        if not table.get(name, "").strip():
            raise ConfigError(f'the key {name} is missing: add it, as in {name} = "{example}"')
    timezone = table.get("timezone", "").strip() or None
    return Schedule(table["key"].strip(), table["cron"].strip(), table["prompt"], timezone, where)


async def store_schedules(agent: Agent[Any], store: Store | None, schedules: Sequence[Schedule], prefix: str) -> None:
    """Make the store's schedules those of the file. One that is no longer in the file must stop costing money.

    `prefix` goes before each key.
    """
    async with open_conversations(agent, store=store, work=False) as chats:
        for each in schedules:
            try:
                await chats.submit(
                    prefix + each.key, each.prompt, cron=each.cron, timezone=each.timezone, message_id=each.message_id
                )
            except ConfigError as error:
                raise ConfigError(f"{each.where}: {error}") from None
        wanted, after = {each.message_id for each in schedules}, None
        while page := await chats.scheduled(prefix=prefix, limit=PAGE, after=after):
            for entry in page:
                if entry.cron and entry.message_id.startswith(ID_PREFIX) and entry.message_id not in wanted:
                    await chats.cancel(entry.key, entry.message_id)
            after = page[-1]
