"""Spend against caps, and the words for a cap that has stopped a turn."""

from collections.abc import Iterator, Mapping
from decimal import Decimal

import attrs

from ...agents import Budget
from .._agent_tree import Spend
from ._board import Board, PageNode
from ._markup import Html, tag, variables
from ._words import dollars, seconds

Amount = int | Decimal  # a `Decimal` is dollars

_LABELS = {"max_tokens": "Tokens", "max_cost_usd": "Cost", "max_tool_calls": "Tool calls"}
_CAPS = {  # by a result's `limit`: the field of a `Budget`, and what it counts
    "maxTokens": ("max_tokens", "tokens"),
    "maxCost": ("max_cost_usd", "cost"),
    "maxToolCalls": ("max_tool_calls", "tool calls"),
    "maxTurns": ("max_turns", "model calls in one turn"),
    "maxWallMs": ("max_wall_ms", "working time"),
    "maxChildren": ("max_children", "child agents"),
    "maxDepth": ("max_depth", "levels of agents"),
}
_OTHER_LIMITS = {
    "allowance": "An allowance is used up.",
    "maxOutputTokens": "The model's reply was cut off for its length.",
    "contentFilter": "The provider's filter stopped the reply.",
    "emptyReply": "The model's reply was empty.",
    "completion": "The answer did not pass its check.",
}


@attrs.frozen
class Caps:
    """The budgets in force. A stored run on its own has none."""

    conversation: Budget | None = None
    message: Budget | None = None
    agents: Mapping[str, Budget | None] = attrs.Factory(dict)  # by name


@attrs.frozen
class _Cap:
    whose: str
    most: Amount
    used: Amount


def meters(board: Board, caps: Caps, *, live: bool, of: PageNode | None = None) -> Iterator[Html]:
    """Render the meters of the run, each against its tightest cap, or those `of` one agent against its own."""
    spend = (of or board.root).spend
    for field, label in _LABELS.items():
        if (used := _amount(spend, field)) is None:
            yield tag("div.meter", tag("span", label), tag("b", "\N{EN DASH}"), tag("small", "no price known"))
            continue
        own = _own_caps(of or board.top, caps, field)
        cap = _tightest(own if of else [*own, *_run_caps(board, caps, field)])
        scope = "this message" if cap and cap.whose == "this message's" else ""
        is_estimate = field != "max_tool_calls" and spend.estimated_tokens > 0
        used, most = (cap.used, cap.most) if cap else (used, None)
        yield meter(label, used, most, live=live, scope=scope, is_estimate=is_estimate)


def meter(
    label: str, used: Amount, cap: Amount | None, *, live: bool, scope: str = "", is_estimate: bool = False
) -> Html:
    figure = tag("span", label, title=label), tag("b", "~" * is_estimate, _figure(used))
    if cap is None:
        return tag("div.meter", figure, tag("small", "no cap") if live else None)
    share = min(float(used) / float(cap), 1) if cap else 1
    limit = tag("small", f"of {_figure(cap)}", (tag("br"), scope) if scope else None)
    level = "spent" if share >= 1 else "low" if share >= 0.8 else None
    return tag("div.meter", figure, limit, tag("span.gauge", **variables(live, share=share)), data_level=level)


def limit_words(board: Board, node: PageNode, caps: Caps) -> str:
    """Which cap has stopped the agent's turn: of all those over it, the one with the least room left."""
    if node.limit not in _CAPS:
        return _OTHER_LIMITS.get(node.limit or "", f"It reached the limit {node.limit}.")
    field, what = _CAPS[node.limit]
    if field == "max_turns":  # which binds no subtree
        found = [*_own_caps(node, caps, field), *(_run_caps(board, caps, field) if node is board.top else ())]
    else:
        found = [cap for each in node.lineage() for cap in _own_caps(each, caps, field)]
        found += _run_caps(board, caps, field)
    has_second_cap = getattr(caps.agents.get(node.successor), field, None) is not None  # counted from the handoff on
    if has_second_cap or (cap := _tightest(found)) is None:
        return f"It reached its cap on {what}."
    most = seconds(float(cap.most) / 1000) if field == "max_wall_ms" else _figure(cap.most)
    return f"It reached {cap.whose} cap on {what}, which is {most}."


def _own_caps(node: PageNode | None, caps: Caps, field: str) -> list[_Cap]:
    if node is None or (most := getattr(caps.agents.get(node.agent), field, None)) is None:
        return []
    return [_Cap(f"{node.agent}'s", most, _used(node.spend, field))]


def _run_caps(board: Board, caps: Caps, field: str) -> Iterator[_Cap]:
    used = _used(board.root.spend, field)
    if (most := getattr(caps.conversation, field, None)) is not None:
        yield _Cap("the conversation's", most, used)
    if (most := getattr(caps.message, field, None)) is not None:
        yield _Cap("this message's", most, used - _used(board.spent_before, field))


def _tightest(caps: list[_Cap]) -> _Cap | None:
    return min(caps, key=lambda cap: cap.most - cap.used, default=None)


def _used(spend: Spend, field: str) -> Amount:
    amount = _amount(spend, field)
    return 0 if amount is None else amount


def _amount(spend: Spend, field: str) -> Amount | None:
    """What counts against a cap, estimates included. `None` if it is not known."""
    match field:
        case "max_tokens":
            return spend.tokens + spend.estimated_tokens
        case "max_cost_usd" if spend.cost_usd is not None:
            return spend.cost_usd + spend.estimated_usd
        case "max_tool_calls":
            return spend.tool_calls
    return None


def _figure(amount: Amount) -> str:
    if isinstance(amount, Decimal):
        return dollars(amount)
    return f"{amount:,}" if amount < 10**6 else f"{amount / 1e6:,.2f} M"
