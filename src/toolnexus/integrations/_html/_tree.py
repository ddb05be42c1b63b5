"""The agents as rows, each with its lane of the timeline."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from .._agent_tree import UNDER_WAY
from ._board import PageNode
from ._markup import Html, tag, variables
from ._timeline import Bar
from ._transcript import failure_words
from ._words import dollars, gist, seconds, status_word, token_count

MAX_BARS = 100  # of one kind in a live lane, which is sent whole at each change


def row(node: PageNode, *, live: bool, with_errors: bool, cap: int | None = None, href: str | None = None) -> Html:
    """Render one agent's row. `cap` is the agent's own cap on tokens."""
    depth = node.id.count("/") - 1
    tokens = token_count(node.spend) + (f" / {cap:,}" if cap is not None else " tokens")
    cost = f" · {dollars(node.spend.cost_usd + node.spend.estimated_usd)}" if node.spend.cost_usd else None
    as_successor = f" as {node.successor}" if node.successor else None
    can_stop = live and node.status in UNDER_WAY
    stop = tag("button.stop", data_action="stop", title="Stop", aria_label=f"Stop {node.name}", tabindex=-1)
    turns, calls = (
        [bar for bar in node.bars if bool(bar.tool) is kind][-MAX_BARS if live else 0 :] for kind in (False, True)
    )
    return tag(
        "div.row",
        tag("span.who", tag("span.dot"), tag("a" if href else "b", node.name, as_successor, href=href)),
        tag("span.state", status_word(node.status)),
        tag("span.spent", tokens, cost),
        stop if can_stop else None,
        tag("span.doing", _doing(node, with_errors)),
        tag("span.lane", (_bar(bar, live) for bar in turns + calls)),
        data_status=status_word(node.status),
        data_agent=node.id if live else None,
        role="treeitem" if live else None,
        aria_level=depth + 1 if live else None,
        tabindex=-1 if live else None,
        **variables(live, depth=depth),
    )


def _doing(node: PageNode, with_errors: bool) -> str:
    if node.error:
        return gist(node.error) if with_errors else failure_words(node)
    if node.limit == "blocked":
        return "A check refused a text."
    if node.limit or node.retrying:
        return "It reached a limit." if node.limit else "Its model call is being tried again."
    if node.progress:
        return gist(node.progress)
    if node.is_script:
        return f"{len(node.children):,} agent{'s' * (len(node.children) != 1)}"
    calls = node.open_calls.values() if node.status in UNDER_WAY else ()
    if len(calls) == 1:
        [call] = calls
        return f"{call.name} {gist(call.args)}"
    if calls:
        names = Counter(call.name for call in calls)
        return ", ".join(f"{name} ({times:,})" if times > 1 else name for name, times in names.most_common(4))
    asked = next((entry for entry in reversed(node.entries) if entry.kind == "user"), None)
    return gist(asked.text if asked else node.prompt)


def _bar(bar: Bar, live: bool) -> Html:
    took = "" if bar.end is None else f", {seconds(bar.end - bar.start)}"
    title = f"{bar.tool or 'turn'}: {bar.status}{took}"
    place = variables(live, start=bar.start, end=bar.end)
    return tag("i.call" if bar.tool else "i", title=title, data_status=bar.status, **place)


def axis(worked: float) -> tuple[float, Html]:
    """The timeline's length, which is four round steps, and its labels."""
    quarter = max(worked, 0.004) / 4
    unit = 3600 if quarter > 1800 else 60 if quarter > 30 else 1
    power = unit * 10 ** math.floor(math.log10(quarter / unit))
    step = next(power * factor for factor in (1, 1.5, 2, 2.5, 3, 4, 5, 7.5, 10, 20) if power * factor >= quarter)
    return 4 * step, tag("div.axis", (tag("span", seconds(step * number) if number else "0") for number in range(5)))


def tally(nodes: Sequence[PageNode]) -> Iterator[tuple[str, int]]:
    """How many agents are in each state, those at work first."""
    counts = Counter(node.status for node in nodes)
    for status in sorted(counts, key=lambda status: (status not in UNDER_WAY, status_word(status))):
        yield status_word(status), counts[status]
