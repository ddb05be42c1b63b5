"""Reading JSON with an integer that msgspec can write and cannot read. Stores of release 0.1.0 may hold one."""

import contextlib
import re
from collections.abc import Callable

from .._values._json import MAX_INT_CHARS

LARGEST = 2**63 - 1  # stands in for a cap or a count that is too large to write or read

_FLOAT_DIGITS = 309  # an integer with fewer also fits a field whose type is float
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_STRING_OR_LONG_NUMBER = re.compile(rb'"(?:[^"\\]++|\\.)*+"|(-?\d{%d,})' % _FLOAT_DIGITS)


def has_long_number(text: bytes) -> bool:
    """A quick test, which digits inside a string pass too."""
    return b"0" * _FLOAT_DIGITS in text.translate(_DIGITS_TO_ZEROS)


def with_readable_numbers(text: bytes, decode: Callable[[bytes], object]) -> bytes:
    """The text, changed as little as it takes for `decode` to read it. If nothing helps, it is returned as it is."""
    if has_long_number(text):
        for change in _quoted, _clamped:
            changed = _STRING_OR_LONG_NUMBER.sub(change, text)
            with contextlib.suppress(ValueError, RecursionError):
                decode(changed)
                return changed
    return text


def _quoted(match: re.Match[bytes]) -> bytes:
    """Turn a long number into a string. This suits a host's value, which may have any type."""
    return b'"%b"' % match[1] if match[1] and len(match[1]) > MAX_INT_CHARS else match[0]


def _clamped(match: re.Match[bytes]) -> bytes:
    """Replace a long number with `LARGEST`. This suits a cap or a count, which must stay a number."""
    return b"%d" % (-LARGEST if match[1].startswith(b"-") else LARGEST) if match[1] else match[0]
