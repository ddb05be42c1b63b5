"""Formats numbers and values for a page."""

import json
import time
from decimal import Decimal
from typing import Any

from .._agent_tree import Spend


def seconds(length: float) -> str:
    if length < 1:
        return f"{length * 1000:.3g} ms"
    if length < 120:
        return f"{length:.3g} s"
    return f"{length / 60:.3g} min" if length < 7200 else f"{length / 3600:,.1f} h"


def moment(seconds_since_epoch: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds_since_epoch))


def dollars(amount: Decimal) -> str:
    return f"${amount:,.2f}" if amount >= 1 or amount == round(amount, 2) else f"${amount:.4f}"


def token_count(spend: Spend) -> str:
    """`~` marks a number that holds an estimate."""
    return f"{'~' * bool(spend.estimated_tokens)}{spend.tokens + spend.estimated_tokens:,}"


def value_text(value: Any, *, indent: int | None = 2) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=indent, default=str)


def status_word(status: str) -> str:
    """The page's word for the status of an agent or a run."""
    return "waiting" if status == "pending" else status


def gist(value: Any, most: int = 140) -> str:
    """The start of a text, or of a call's arguments, on one line."""
    values = value.values() if isinstance(value, dict) else [] if value is None else [value]
    words = " · ".join(" ".join(value_text(each, indent=None)[: 4 * most].split()) for each in values)
    return words if len(words) <= most else f"{words[:most]}…"
