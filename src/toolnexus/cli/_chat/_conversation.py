"""The conversation that the shell is in, and what the shell remembers about it between turns."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import attrs

from ... import Document, Image, ToolResult
from ...agents import Conversations
from ...stores import RunView
from .._board import Board, Row
from .._flags import Flags, changed_llm
from .._stored import calls, handle_status
from .._team import Team
from .._terminal import note
from ._agents import ShellTeam
from ._approvals import Approvals
from ._saving import Latest, ShellState, StateFile
from ._undo import Edits


class Conversation:
    """`spec` is TEAM as it was typed. `news` and `attachments` go to the model with the next prompt."""

    def __init__(
        self,
        chats: Conversations[Any],
        key: str,
        team: ShellTeam,
        edits: Edits,
        flags: Flags,
        loaded: Team,
        spec: str | None,
        attachments: Sequence[Image | Document],
    ) -> None:
        self.chats, self.team, self.edits, self.attachments = chats, team, edits, list(attachments)
        self._flags, self._loaded, self._spec = flags, loaded, spec
        self._latest = Latest(flags.store) if flags.store else None
        self._chosen_model: str | None = None
        self._begin(key)

    def _begin(self, key: str) -> None:
        self.key = key
        self.has_begun = self.was_continued = False
        self._file = StateFile(self._flags.store, key) if self._flags.store else None
        self.approvals = Approvals(self.team.roots)
        self.board = Board()  # every agent so far
        self.news: list[str] = []
        self.raised: Counter[str] = Counter()  # what `/budget` has added to caps that have only their default
        self.last_result: ToolResult | None = None

    async def open(self, stored: RunView | None) -> Sequence[dict[str, Any]]:
        """End any turn that a killed process left unfinished, and return the conversation's history."""
        if stored is None:
            await self.chats.inspect(self.key)  # a store that cannot be used says so before anything is typed
            if self._flags.store and self._flags.run_id:
                note(f"A new conversation, kept as the run {self.key}.")
            return []
        await self.chats.interrupt(self.key)
        self.has_begun = self.was_continued = True
        if self._file:
            await self._take_up(self._file.state)
        for each in stored.handles:
            state = handle_status(stored, each)
            row = Row(state, each.total_tokens, each.estimated_tokens, calls(each), cost=each.cost_usd)
            self.board.rows[each.id] = row
        return stored.root.children[0].history

    async def _take_up(self, state: ShellState) -> None:
        self.news = list(state.news)
        if state.model and self._flags.model in (None, state.model):
            await self.use_model(state.model)
            note(f"The model is still {state.model}, as /model set it.")
        elif state.model:
            note(f"The model is {self.model_name()} from now on, and not {state.model}, which /model had set.")
        self.save_state()

    def save_state(self) -> None:
        if self._file and self.has_begun:
            self._file.set(ShellState(self._chosen_model, self.team.is_sandboxed, list(self.news)))

    def begin_turn(self) -> None:
        self.has_begun = True
        self.save_state()
        self.edits.begin_turn()
        if self._latest and not self._latest.set(self._spec, self.key):  # each time, as another shell may have run
            self._latest = None

    async def clear(self) -> str:
        """Begin a new conversation, and say what has become of the old one."""
        old, is_saved = self.key, self._flags.store and self.has_begun
        if not self._flags.store:
            await self.chats.delete(old)
        self._begin(os.urandom(6).hex())
        self.edits.forget()
        return "A new conversation." + f" The last one is saved as the run {old}." * bool(is_saved)

    def model_name(self) -> str:
        own = self.team.first.model
        name = own if isinstance(own, str) and own != "inherit" else getattr(own, "model", None)
        return name or self._flags.llm(self._loaded).model or os.environ.get("TOOLNEXUS_MODEL", "")

    async def use_model(self, name: str) -> None:
        """Switch the model as `--model` would, and also for the first agent if it has a model of its own."""
        first, self._flags = self.team.first, attrs.evolve(self._flags, model=name)
        first.model = None if isinstance(first.model, str | None) else changed_llm(first.model, model=name)
        await self.chats.reload(first, llm=self._flags.llm(self._loaded))
        self._chosen_model = name
