"""Gives a `Decimal` the digits that the model wrote.

Hooks, guardrails and journals get arguments as plain JSON, where 19.90 is the float 19.9, and 12345678901234567.89 has
no cents. So arguments are converted as they are. Each float that has then become a `Decimal` is replaced by its text,
and the conversion is done again.
"""

import re
from typing import Any

import msgspec

_DECIMAL = re.compile(r"-?\d+(\.\d+)?(E[-+]?\d+)?", re.IGNORECASE)
_NOT_AS_A_FLOAT = re.compile(r"\.\d*0(?!\d)|[\d.]{16}|\d[eE][-+\d]")
_decode = msgspec.json.Decoder().decode
_decode_with_digits = msgspec.json.Decoder(float_hook=str).decode


def may_lose_digits(written: str) -> bool:
    """A quick test, which spares nearly every call the rest."""
    return _NOT_AS_A_FLOAT.search(written) is not None


def with_digits(given: Any, written: Any, shown: Any) -> Any:
    """`given`, with each float replaced by its text in `written` where `shown`, its converted form, has a decimal.

    A float that a hook has changed stays as it is.
    """
    if isinstance(given, float):
        is_decimal = isinstance(shown, str) and _DECIMAL.fullmatch(shown)
        is_same = isinstance(written, str) and _DECIMAL.fullmatch(written) and float(written) == given
        return written if is_decimal and is_same else given
    if not isinstance(shown, dict | list):
        return given
    try:
        parts = _decode(given) if isinstance(given, str) else given
        while isinstance(written, str) and not _DECIMAL.fullmatch(written):  # some models put JSON in a string
            written = _decode_with_digits(written)
    except (ValueError, RecursionError):
        return given
    if all(isinstance(each, dict) for each in (parts, written, shown)):
        assert isinstance(shown, dict)
        return {key: with_digits(item, written.get(key), shown.get(key)) for key, item in parts.items()}
    if all(isinstance(each, list) for each in (parts, written, shown)):
        return [*map(with_digits, parts, written, shown), *parts[min(len(written), len(shown)) :]]
    return given
