"""The prompts of one map, and the way back from its items to their rows."""

from array import array
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

import attrs
import trio

from ... import ConfigError, Document, Image
from ...agents import Agent
from .._flags import read_attachment
from ._brake import Brake
from ._input import Entry, Input


@attrs.define
class Prompts:
    """Each row at `positions`, `samples` times. It has a length, so that the map knows when a budget just sufficed.

    A row is left out if an attachment cannot be read, or if it is no input for the workflow that `agent` may be.
    `on_unreadable` gets it with the reason.
    """

    _agent: Agent[Any]
    _source: Input
    _positions: Sequence[int]
    _samples: int
    _shared: Sequence[Image | Document]  # attached to every prompt
    _on_unreadable: Callable[[Entry, str], None] = lambda _entry, _reason: None
    _brake: Brake | None = None
    _given: "array[int]" = attrs.field(init=False, factory=lambda: array("L"))  # the positions of the rows so far
    _key: str | None = attrs.field(init=False, default=None)

    def __len__(self) -> int:
        return len(self._positions) * self._samples

    async def __aiter__(self) -> AsyncGenerator[Any, None]:
        body = self._agent.registry()[self._agent.name].body
        for position in self._positions:
            entry = self._source.at(position)
            try:
                own = [await trio.to_thread.run_sync(_read, path) for path in entry.attachments]
                prompt = [entry.prompt, *self._shared, *own] if self._shared or own else entry.prompt
                if body:
                    body.to_content(prompt)
            except ConfigError as error:
                self._on_unreadable(entry, str(error))
                continue
            self._given.append(position)
            for sample in range(self._samples):
                if self._brake:
                    await self._brake.admit()
                self._key = f"{entry.key} (sample {sample + 1})" if entry.key and sample else entry.key
                yield prompt

    def key_of_last(self, _prompt: object) -> str | None:
        return self._key

    def position_of_last(self) -> int:
        return self._given[-1]

    def row_of(self, index: int) -> tuple[Entry, int]:
        """The row of the map's item, and which of its samples that is."""
        row, sample = divmod(index, self._samples)
        return self._source.at(self._given[row]), sample


def _read(path: str) -> Image | Document:
    """A model would make up an answer about a file with nothing in it."""
    if not (attachment := read_attachment(path)).data.strip():
        raise ConfigError(f"{path!r} is empty")
    return attachment
