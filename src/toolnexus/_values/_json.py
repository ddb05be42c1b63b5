"""Python values as JSON, for three readers.

| Function      | For               | A secret, or a field that a repr hides | A value with no JSON form |
|---------------|-------------------|----------------------------------------|---------------------------|
| `to_json`     | a model           | is masked, or left out                 | raises                    |
| `to_storable` | a store           | is masked, or left out                 | becomes its repr          |
| `to_plain`    | the host's code   | is kept                                | raises                    |

msgspec writes every field of a dataclass or an attrs class, and has no hook for them. So the first two take the value
apart in `_copy`, and leave only the leaves to msgspec.
"""

import copy
import dataclasses
import enum
import json
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import msgspec

from ._media import Document, Image
from ._text import encodable

MAX_STORED_DEPTH = 200
MAX_INT_CHARS = 4300  # msgspec reads no longer integer, and counts its sign

_SCALARS = frozenset({type(None), bool, int, float, str})
_CONTAINERS = frozenset({dict, list, tuple})
_MAX_DEPTH = 1000


def to_json(value: object) -> str:
    """The text that a model is shown."""
    plain = _copy(value, _MAX_DEPTH, storing=False)
    try:
        return msgspec.json.encode(plain).decode()
    except UnicodeEncodeError:  # only `json` takes the lone surrogates of an undecodable file name
        return json.dumps(plain, separators=(",", ":"))


def to_storable(value: object) -> Any:
    """A copy that msgspec can write and read back, whatever the value. A dict's entries are given up one by one."""
    if isinstance(value, dict):
        return {_key(key, storing=True): _copy_or_note(item) for key, item in value.items()}
    return _copy_or_note(value)


def to_plain(value: object) -> Any:
    """A copy in dicts, lists and scalars that converts back to the same value."""
    plain = msgspec.to_builtins(value, str_keys=True, enc_hook=_simplify_losslessly)
    return _without_tuples(plain) if type(plain) in _CONTAINERS else plain


def _copy(value: Any, room: int, storing: bool) -> Any:
    """Dicts with text keys, lists and scalars, at most `room` levels deep."""
    if type(value) in _SCALARS:
        return _storable_scalar(value) if storing else value
    if not room:
        raise RecursionError("the value is circular, or nested too deeply")
    room -= 1
    if isinstance(value, list | tuple | set | frozenset):
        return [_copy(item, room, storing) for item in value]
    if isinstance(value, dict | Mapping):
        return {_key(key, storing): _copy(item, room, storing) for key, item in value.items()}
    if isinstance(value, Image | Document) and not storing:
        raise TypeError("an Image or a Document must be returned alone, or in a list with strings")
    if isinstance(value, enum.Enum):
        return _copy(value.value, room, storing)
    if not storing and hasattr(value, "model_dump"):  # the class decides, through its aliases and serialisers
        return _copy(_dump(value), room, storing)
    if not storing and isinstance(value, msgspec.Struct):  # likewise, through its tag and its defaults
        return msgspec.to_builtins(_struct_of_copies(value, room))
    if (fields := _fields(value)) is not None:
        shown = {name: getattr(value, name, msgspec.UNSET) for name, visible in fields.items() if visible}
        names = dict(zip(fields, getattr(value, "__struct_encode_fields__", fields), strict=True))
        return {
            names[name]: _copy(item, room, storing)
            for name, item in shown.items()
            if item is not msgspec.UNSET and not (name[0] == "_" and (storing or attrs.has(type(value))))
        }
    try:
        simpler = msgspec.to_builtins(value)  # dates, bytes, decimals and the like
    except TypeError:
        # A store does not unfold a collection of an unknown kind: a range or an array can be of any size.
        simpler = _simplify(value) if not storing or isinstance(value, str | int | float | os.PathLike) else repr(value)
    return _copy(simpler, room, storing)


def _copy_or_note(value: object) -> Any:
    try:
        return _copy(value, MAX_STORED_DEPTH, storing=True)
    except Exception as error:  # a cycle, or whatever a repr raises
        return f"<{type(value).__name__} that could not be stored: {type(error).__name__}>"


def _storable_scalar(value: object) -> object:
    if type(value) is str:
        return encodable(value)
    if type(value) is int and value.bit_length() > 64:
        try:
            digits = str(value)
        except ValueError:  # Python refuses so many digits, since they take quadratic time
            return hex(value)
        return digits if len(digits) > MAX_INT_CHARS else value
    return value


def _key(key: object, storing: bool) -> str:
    plain = _copy_or_note(key) if storing else _copy(key, _MAX_DEPTH, storing)
    return plain if type(plain) is str else json.dumps(plain, ensure_ascii=False, separators=(",", ":"))


def _fields(value: object) -> dict[str, bool] | None:
    """An object's fields, and whether its repr shows each one. Hidden fields hold secrets, as an `LLM`'s do."""
    kind: Any = type(value)
    if isinstance(value, msgspec.Struct):
        return dict.fromkeys(value.__struct_fields__, True)
    if hasattr(kind, "model_fields"):  # pydantic
        return {name: bool(field.repr) for name, field in kind.model_fields.items()}
    if attrs.has(kind):
        return {field.name: field.repr is True for field in attrs.fields(kind)}
    if dataclasses.is_dataclass(kind):
        return {field.name: bool(field.repr) for field in dataclasses.fields(kind)}
    return None


def _struct_of_copies(struct: msgspec.Struct, room: int) -> msgspec.Struct:
    """A field that has its default stays as it is, where the class leaves those out."""
    struct, config = copy.copy(struct), struct.__struct_config__
    omits = config.omit_defaults and not config.array_like
    defaults = dict(zip(reversed(struct.__struct_fields__), reversed(struct.__struct_defaults__), strict=False))
    for name in struct.__struct_fields__:
        item = getattr(struct, name)
        at_default = item is defaults.get(name) or (type(item) is set and not item)
        if item is not msgspec.UNSET and not (omits and at_default):
            msgspec.structs.force_setattr(struct, name, _copy(item, room, storing=False))
    return struct


def _dump(model: Any) -> Any:
    hidden = _hidden(model)
    return model.model_dump(mode="json", by_alias=True, **({"exclude": hidden} if hidden else {}))


def _hidden(value: Any) -> dict[Any, Any] | bool:
    """Whatever a repr hides inside the value, in the shape of pydantic's `exclude`. `True` stands for all of it."""
    if type(value) in _SCALARS:
        return False
    if getattr(value, "__pydantic_root_model__", False):
        return _hidden(value.root)
    if isinstance(value, set | frozenset):  # its members have no place by which to name them
        return any(map(_hidden, value))
    if isinstance(value, Mapping):
        found = {key: _hidden(item) for key, item in value.items()}
    elif isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
        found = dict(enumerate(map(_hidden, value)))
    else:
        computed = getattr(type(value), "model_computed_fields", {})
        fields = (_fields(value) or {}) | {name: field.repr for name, field in computed.items()}
        fields |= dict.fromkeys(getattr(value, "__pydantic_extra__", None) or (), True)
        found = {name: not visible or _hidden(getattr(value, name, None)) for name, visible in fields.items()}
    return {key: inner for key, inner in found.items() if inner}


def _simplify(value: Any) -> Any:
    """One step towards JSON for what msgspec does not know. pydantic is imported only to handle its own values."""
    if type(value).__module__.startswith("pydantic"):
        import pydantic_core

        return pydantic_core.to_jsonable_python(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # arrays and numpy's scalars
        return value.tolist()
    for base in (str, int, float):
        if isinstance(value, base):
            return base(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Collection):
        return list(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON")


def _simplify_losslessly(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return _bytes_as_text(value.model_dump(by_alias=True, round_trip=True))
    return value.get_secret_value() if hasattr(value, "get_secret_value") else _simplify(value)


def _bytes_as_text(dumped: Any) -> Any:
    """pydantic reads a string into bytes as UTF-8, so it would take msgspec's base64 for the bytes themselves."""
    if type(dumped) is dict:
        return {key: _bytes_as_text(item) for key, item in dumped.items()}
    if type(dumped) in (list, tuple):
        return list(map(_bytes_as_text, dumped))
    return dumped.decode() if type(dumped) is bytes else dumped


def _without_tuples(value: Any) -> Any:
    if type(value) is not dict:
        return [_without_tuples(item) if type(item) in _CONTAINERS else item for item in value]
    for key, item in value.items():
        if type(item) in _CONTAINERS:
            value[key] = _without_tuples(item)
    return value
