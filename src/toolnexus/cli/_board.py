"""The tree of agents as rows of text."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
from rich.text import Text

from ..integrations._agent_tree import AgentTree, Node, code_of
from ._text import count, one_line, to_json, tokens

_STYLES = {"running": "cyan", "done": "green", "error": "red"}
_STYLES |= dict.fromkeys(("pending", "incomplete", "interrupted"), "yellow")


@attrs.define(eq=False)
class Row(Node):
    about: str = ""  # shown in place of its prompt

    def spent(self) -> str:
        return tokens(self.spend.tokens, self.spend.estimated_tokens, self.spend.cost_usd)

    def doing(self) -> str:
        if self.progress:
            return one_line(self.progress)
        if self.is_script and not self.about:
            return self.limit or count(len(self.children), "agent")
        if len(self.calls) == 1:
            [call] = self.calls.values()
            return describe_call(call.name, call.args)
        names = Counter(call.name for call in self.calls.values()) or self.tools_used
        tools = ", ".join(one_line(name) + f" x{times}" * (times > 1) for name, times in names.items())
        about = self.about or self.limit or one_line(self.error or self.prompt.strip().partition("\n")[0])
        return tools if self.calls else " · ".join(filter(None, [tools, about]))


def describe_call(name: str, args: Mapping[str, Any]) -> str:
    if (code := code_of(name, args)) is not None:
        return f"{name} ({count(len(code.strip().splitlines()), 'line')})"
    return one_line(" ".join([name, *(value if isinstance(value, str) else to_json(value) for value in args.values())]))


def short_id(handle_id: str) -> str:
    return one_line(handle_id.removeprefix("root/"))


class Board(AgentTree[Row]):
    def __init__(self) -> None:
        super().__init__(Row)

    def rows(self) -> list[Row]:
        return [row for row in self.nodes.values() if row.parent]

    def draw(self, most: int | None = None, *, width: int | None = None, spinner: str = "") -> Text:
        """Past `most` rows, those at work come first and one line counts the rest. Lines are cut at `width`."""
        rows = self.rows()
        shown = _choose(rows, most or len(rows))
        entries = [(branch, one_line(row.name), row) for branch, row in _walk(self.root, shown, None)]
        names = max((len(branch + name) for branch, name, _ in entries), default=0)
        states = max((len(row.status) for *_, row in entries), default=0)
        spend = max((len(row.spent()) for *_, row in entries), default=0)
        lines = [
            Text.assemble(
                (branch, "dim"),
                (name.ljust(names - len(branch)), "bold"),
                (f" {spinner if spinner and row.status == 'running' else ' '} ", "cyan"),
                (row.status.ljust(states), _STYLES.get(row.status, "dim")),
                f"  {row.spent():>{spend}}",
                (f"  {row.doing()}".rstrip(), "dim"),
            )
            for branch, name, row in entries
        ]
        if rest := Counter(row.status for row in rows if row not in shown):
            states_left = ", ".join(f"{number:,} {state}" for state, number in rest.items())
            lines.append(Text(f"   and {rest.total():,} more: {states_left}", "dim"))
        if width:
            for line in lines:
                line.truncate(width, overflow="ellipsis")
        return Text("\n").join(lines)


def _choose(rows: list[Row], most: int) -> set[Row]:
    shown: set[Row] = set()
    for row in sorted(rows, key=lambda each: each.status not in ("running", "pending")):
        missing = [each for each in row.lineage() if each.parent and each not in shown]
        if len(shown) + len(missing) > most:
            break
        shown.update(missing)
    return shown


def _walk(parent: Row, shown: set[Row], indent: str | None) -> Iterator[tuple[str, Row]]:
    for child in (family := [each for each in parent.children if each in shown]):
        branch, below = ("└─ ", "   ") if child is family[-1] else ("├─ ", "│  ")
        yield "" if indent is None else indent + branch, child
        yield from _walk(child, shown, "" if indent is None else indent + below)
