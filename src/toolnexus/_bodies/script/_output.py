"""What leaves a script, as text of a bounded size. A small value in a script can be a vast one when written out."""

import json
import reprlib
from typing import Any

MAX_OUTPUT_CHARS = 20_000


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return list(value)
    return getattr(value, "attributes", None) or str(value)  # an instance of the script's own class has these


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_plain)


def json_within(value: Any, limit: int) -> str:
    """The value's JSON, or else a start of it that is longer than `limit`. Raises `TypeError`."""
    parts, size = [], 0
    try:
        for part in _ENCODER.iterencode(value):
            parts.append(part)
            if (size := size + len(part)) > limit:
                break
    except (ValueError, RecursionError) as error:
        raise TypeError(str(error)) from None
    return "".join(parts)


def shown(value: Any) -> str:
    """The value of a script's last expression."""
    try:
        return "" if value is None else value if isinstance(value, str) else json_within(value, MAX_OUTPUT_CHARS)
    except TypeError:
        try:
            return _Repr().repr(value)
        except ValueError as error:  # an integer with too many digits
            return f"[the last expression cannot be shown: {error}]"


class _Repr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxdict, self.maxlist, self.maxstring = 2, 200, 200, 200


class Output:
    """The start of what a script has printed."""

    def __init__(self) -> None:
        self._printed = ""

    def write(self, stream: str, text: str) -> None:
        if len(self._printed) <= MAX_OUTPUT_CHARS:
            self._printed += text

    def ending_with(self, last: str) -> str:
        """What was printed, then the last expression or the error. Neither crowds the other out."""
        printed = self._printed.removesuffix("\n")
        last = _cut(last, MAX_OUTPUT_CHARS - min(len(printed), MAX_OUTPUT_CHARS // 2))
        return "\n".join(filter(None, (_cut(printed, MAX_OUTPUT_CHARS - len(last)), last)))


def _cut(text: str, limit: int) -> str:
    note = f"\n[cut: a script's output may have {MAX_OUTPUT_CHARS:,} characters]"
    return text if len(text) <= limit else text[: limit - len(note) - 1] + note
