"""The conversation that the shell is in, and what the shell remembers about it between turns."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import attrs

from ... import ConfigError, Document, Image, ToolResult
from ...agents import Budget, Conversations, Workflow
from ...stores import RunView
from .._board import Board
from .._flags import Flags, changed_llm
from .._stored import calls, when
from .._team import Team
from .._terminal import note
from .._text import count, one_line
from ._agents import ShellTeam
from ._approvals import Approvals
from ._reopening import read_conversation, recap, recent_runs
from ._saving import Latest, ShellState, StateFile
from ._undo import Edits


class Conversation:
    """`spec` is TEAM as it was typed. `news` and `attachments` go to the model with the next prompt."""

    def __init__(
        self,
        chats: Conversations[Any],
        store: Any,
        key: str,
        team: ShellTeam,
        edits: Edits,
        flags: Flags,
        loaded: Team,
        spec: str | None,
        attachments: Sequence[Image | Document],
    ) -> None:
        self.chats, self.team, self.edits, self.attachments = chats, team, edits, list(attachments)
        self._store, self._flags, self._loaded, self._spec = store, flags, loaded, spec
        self._listed: list[str] = []  # what `/resume` last showed
        self._latest = Latest(flags.store) if flags.store else None
        self._chosen_model: str | None = None
        self._begin(key)

    def _begin(self, key: str) -> None:
        self.key = key
        self.has_begun = False
        self._file = StateFile(self._flags.store, key) if self._flags.store else None
        self.edits.switch_to(self._file.undo_folder if self._file else None)
        self.approvals = Approvals(self.team.roots, self._loaded.ask_before_bash)
        self.context_tokens = 0  # of the first agent's latest model call
        self.board = Board()  # every agent so far
        self.news: list[str] = []
        self.raised: Counter[str] = Counter()  # what `/budget` has added to caps that have only their default
        self.last_result: ToolResult | None = None

    async def open(self, stored: RunView | None) -> Sequence[dict[str, Any]]:
        """End any turn that a killed process left unfinished, recall the latest messages, and return them all."""
        if stored is None:
            await self.chats.inspect(self.key)  # a store that cannot be used says so before anything is typed
            if self._flags.store and self._flags.run_id:
                note(f"A new conversation, kept as the run {self.key}.")
            return []
        if not isinstance(self.team.first, Workflow):  # which goes on with the next message, or when it is due
            await self.chats.interrupt(self.key)
        self.has_begun = True
        if self._file:
            await self._take_up(self._file.state)
        for each in stored.handles:
            self.board.restore(stored, each).about = calls(each)
        history = stored.root.children[0].history
        recap(stored, history, has_caps=self._flags.budget != Budget())
        return history

    async def _take_up(self, state: ShellState) -> None:
        self.news, self.context_tokens = list(state.news), state.context_tokens
        self.approvals.allowed = dict(state.allowed)
        if state.model and self._flags.model in (None, state.model):
            await self.use_model(state.model)
            note(f"The model is still {state.model}, as /model set it.")
        elif state.model:
            note(f"The model is {self.model_name()} from now on, and not {state.model}, which /model had set.")
        self.save_state()

    def save_state(self) -> None:
        if self._file and self.has_begun:
            state = ShellState(
                model=self._chosen_model,
                sandbox=self.team.is_sandboxed,
                news=list(self.news),
                allowed=dict(self.approvals.allowed),
                folder=os.getcwd(),
                context_tokens=self.context_tokens,
            )
            self._file.set(state)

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
        return "A new conversation." + f" The last one is saved as the run {old}." * bool(is_saved)

    async def list_saved(self) -> str:
        """This folder's other conversations, numbered for `resume`."""
        runs = await recent_runs(self._store, self._saved_in())
        runs = [run for run in runs if run.run_id != self.key]
        self._listed = [run.run_id for run in runs]
        lines = [
            f"{number:>2}. {when(run.updated)}  {run.run_id}  {one_line(run.title or '', 60)}"
            for number, run in enumerate(runs, 1)
        ]
        return "\n".join(
            [*lines, "Reopen one with /resume NUMBER."] if lines else ["This folder has no other conversation."]
        )

    async def resume(self, choice: str) -> str:
        """Switch to a saved conversation, by its number in the list or by its id. Raises `ConfigError`."""
        if not self._listed:
            await self.list_saved()
        key = {str(number): each for number, each in enumerate(self._listed, 1)}.get(choice.rstrip("."), choice)
        if key == self.key:
            return "That is this conversation."
        if (stored := await read_conversation(self._store, key, self.team.first.name)) is None:
            raise ConfigError(f"there is no saved conversation {choice!r}: /resume lists them")
        if StateFile(self._saved_in(), key).state.sandbox and not self.team.is_sandboxed:
            raise ConfigError(f"that conversation is in the sandbox: leave, and start again with --run-id {key}")
        self._begin(key)
        await self.open(stored)
        return f"Reopened {key}."

    def _saved_in(self) -> str:
        if not self._flags.store:
            raise ConfigError("this shell saves nothing, so it has no conversation to reopen")
        return self._flags.store

    @property
    def is_saved(self) -> bool:
        return self._file is not None

    def context_use(self) -> str:
        """How full the context is: the share of the size at which older messages are summarised."""
        most = self._loaded.compacts_at or self.team.compacts_at
        return f"{self.context_tokens / most:.0%} of {most:,} tokens" if most else count(self.context_tokens, "token")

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
