"""Text from models, tools and files, made safe to print."""

import difflib
import json
import os
import re
import site
import traceback
import unicodedata
from collections.abc import Collection
from decimal import Decimal
from pathlib import Path
from typing import Any

# Controls but for tab and line feed, the marks that reorder or break a line, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def clean(text: str) -> str:
    """Escape the control characters that a terminal would obey."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def exact(text: str) -> str:
    """Escape every invisible character, for text that a person is to approve."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def one_line(text: str, most: int = 200) -> str:
    line = " ".join(clean(text[: 4 * most]).split())
    return line if len(line) <= most else f"{line[: most - 1]}…"


def to_json(value: Any, *, indent: int | None = None) -> str:
    """JSON that gives the text back unchanged, and is safe to print."""
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=str)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def tokens(billed: int, estimated: int, cost: Decimal | None = None) -> str:
    """`~` marks a number that holds an estimate. The cost follows, if it is known and anything was billed."""
    price = f", {dollars(cost)}" if cost is not None and (billed or cost) else ""
    return "~" * bool(estimated) + count(billed + estimated, "token") + price


def dollars(amount: Decimal) -> str:
    """In cents, or with two significant digits if that is finer."""
    return f"${amount:,.{max(2, 1 - amount.adjusted()) if amount else 2}f}"


def nearest(name: str, known: Collection[str]) -> str:
    """The end of a message about an unknown name."""
    lowered = {each.lower(): each for each in known}
    if near := difflib.get_close_matches(name.lower(), lowered, n=1):
        return f"did you mean {lowered[near[0]]!r}?"
    return f"choose from {', '.join(known)}" if known else "there is none to choose from"


def plain_key(name: str) -> str:
    """Normalise a key or a column's name, ignoring case, spaces, dashes and underscores."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def raised_at(error: BaseException) -> str:
    """The last line of the user's own code that an error has passed, as in ` (flows.py, line 7)`, or else nothing."""
    libraries = (str(Path(__file__).parents[1]) + os.sep, os.path.dirname(os.__file__), *site.getsitepackages(), "<")
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(libraries)]
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
