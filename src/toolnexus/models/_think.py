"""Reasoning that a model writes into its answer, as a leading `<think>` block.

Open models do so wherever the server has no parser for their reasoning. A block that is never closed is all reasoning.

The chat templates of DeepSeek-R1 and QwQ put the opening tag in the prompt, so the reply has only the closing one. That
shows too late for a stream, which has passed the reasoning on as text by then.
"""

import re
from collections.abc import Callable

OPEN, CLOSE = "<think>", "</think>"
# A text that speaks of the tag has it within a line, in quotes or after a space.
_LONE_CLOSE = re.compile(r"(?<![ \t`'\"])</think>[ \t]*\r?\n|^</think>\Z", re.MULTILINE)


class ThinkFilter:
    """Sorts the pieces of a reply into reasoning and answer, wherever they are cut. Call `end` after the last."""

    def __init__(self, on_reasoning: Callable[[str], None], on_answer: Callable[[str], None]) -> None:
        self._on_reasoning, self._on_answer = on_reasoning, on_answer
        self._space: list[str] = []  # what the reply began with, which is the answer's unless a block follows
        self._held = ""  # may be the start of a tag
        self._has_thought = self._is_thinking = self._is_answering = False

    def add(self, piece: str) -> None:
        if self._is_answering:
            return self._on_answer(piece)
        text, self._held = self._held + piece, ""
        if not self._has_thought:
            start = text.lstrip()
            self._space.append(text[: len(text) - len(start)])
            if not start.startswith(OPEN):
                self._held = start
                if not OPEN.startswith(start):
                    self.end()
                return None
            text, self._has_thought, self._is_thinking = start.removeprefix(OPEN), True, True
        if self._is_thinking:
            thought, closed, text = text.partition(CLOSE)
            if not closed and (at := thought.rfind("<", -len(CLOSE))) >= 0 and CLOSE.startswith(thought[at:]):
                thought, self._held = thought[:at], thought[at:]
            self._is_thinking = not closed
            if thought:
                self._on_reasoning(thought)
        if text := text.lstrip():
            self._is_answering = True
            self._on_answer(text)
        return None

    def end(self) -> None:
        """Pass on what was held back."""
        if self._is_thinking and self._held:
            self._on_reasoning(self._held)
        elif not self._has_thought and (text := "".join(self._space) + self._held):
            self._on_answer(text)
        self._space, self._held, self._is_answering = [], "", True


def split_thought(text: str) -> tuple[str, str]:
    """The reasoning and the answer of a whole reply."""
    if (start := text.lstrip()).startswith(OPEN):
        thought, _, answer = start.removeprefix(OPEN).partition(CLOSE)
        return thought, answer.lstrip()
    if (at := text.find(CLOSE)) >= 0 and _LONE_CLOSE.match(text, at):
        thought = text[:at]
        if OPEN not in thought and not thought.count("```") % 2:
            return thought, text[at + len(CLOSE) :].lstrip()
    return "", text
