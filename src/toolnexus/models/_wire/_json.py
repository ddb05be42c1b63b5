"""JSON from outside: any field can be absent or null, and one of the wrong type is an error."""

import json
from typing import Any, TypeVar

import msgspec

from .._failure import Failure, excerpt

T = TypeVar("T")
Json = dict[str, Any]


class _Number(float):
    """A number with a fraction, and the digits that it was written with, which a `Decimal` argument needs."""

    def __init__(self, text: str) -> None:
        self.text = text


def _as_float(value: object) -> float:
    if not isinstance(value, _Number):
        raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON")
    return float(value)


_decode = msgspec.json.Decoder(float_hook=_Number).decode
_encode = msgspec.json.Encoder(enc_hook=_as_float).encode


class NotJson(Failure):
    pass


def decode(data: str | bytes) -> Any:
    try:
        return _decode(data)
    except (ValueError, RecursionError):
        pass  # msgspec is fast, and refuses what servers do send: NaN, or the half of a surrogate pair in a delta
    text = data if isinstance(data, str) else data.decode("utf-8-sig", "replace")
    try:
        return json.loads(text, parse_float=_Number)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise NotJson(f"the reply is not valid JSON ({error})", said=excerpt(text)) from None


def too_deep() -> Failure:
    return Failure("the reply is JSON nested too deeply")


def encode(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return mend(json.dumps(value, ensure_ascii=False)).encode()


def storable(value: Json) -> Json:
    """A copy of what `decode` gave, in plain JSON values."""
    return msgspec.json.decode(encode(value), type=Json)


def mend(text: str) -> str:
    """Join surrogate pairs, and replace the halves that have no partner."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _typed(value: object, kind: type[T], wanted: str) -> T:
    if isinstance(value, kind):
        return value
    if value is None:
        return kind()
    raise Failure(f"the reply is malformed: it has {type(value).__name__} where {wanted} belongs")


def obj(value: object) -> Json:
    return value if type(value) is dict else _typed(value, dict, "an object")


def objects(value: object) -> list[Json]:
    return [obj(item) for item in _typed(value, list, "a list") if item is not None]


def string(value: object) -> str:
    return value if type(value) is str else _typed(value, str, "a string")


def index(value: object) -> int | None:
    return value if value is None or type(value) is int else _typed(value, int, "an index")


def count(value: object) -> int:
    """A token count. A nonsensical one is no reason to lose the answer."""
    return int(value) if isinstance(value, int | float) and 0 < value < 2**53 else 0


def arguments(value: object) -> str:
    """A call's arguments as text, however they came."""
    return "" if value is None else value if isinstance(value, str) else _as_written(value)


def _as_written(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join([f"{_as_written(str(key))}: {_as_written(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_written, value)) + "]"
    return value.text if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)
