"""The host's own values, in a result's metadata or in a request's or answer's data, as a store keeps them."""

import dataclasses
import enum
import os
from collections.abc import Mapping
from typing import Any

import attrs
import msgspec

from .._base._text import encodable

_MAX_DEPTH = 200


def plain(value: object) -> Any:
    """A JSON copy, whatever the value. Each entry of a dict is kept or given up on its own."""
    if isinstance(value, dict):
        return {_key(key): _or_note(item) for key, item in value.items()}
    return _or_note(value)


def _or_note(value: object) -> object:
    try:
        return _copy(value, _MAX_DEPTH)
    except Exception as error:  # a cycle, or whatever a repr raises
        return f"<{type(value).__name__} that could not be stored: {type(error).__name__}>"


def _copy(value: object, room: int) -> object:
    if value is None or type(value) in (bool, int, float):
        return value
    if type(value) is str:
        return encodable(value)
    if not room:
        raise RecursionError
    if isinstance(value, enum.Enum):
        return _copy(value.value, room - 1)
    if isinstance(value, os.PathLike):
        return _copy(os.fspath(value), room - 1)
    if isinstance(value, list | tuple | set | frozenset):
        return [_copy(item, room - 1) for item in value]
    if (entries := value if isinstance(value, Mapping) else _fields(value)) is not None:
        return {_key(key): _copy(item, room - 1) for key, item in entries.items()}
    return msgspec.to_builtins(value, enc_hook=repr)


def _fields(value: Any) -> dict[str, object] | None:
    """Those of an object's fields that its repr shows as they are. The others hold secrets, as an `LLM`'s do."""
    kind: Any = type(value)
    if isinstance(value, msgspec.Struct):
        return {field.encode_name: getattr(value, field.name) for field in msgspec.structs.fields(value)}
    if hasattr(kind, "model_fields"):  # pydantic
        return {name: getattr(value, name) for name, field in kind.model_fields.items() if field.repr}
    fields: Any
    if attrs.has(kind):
        fields = attrs.fields(kind)
    elif dataclasses.is_dataclass(kind):
        fields = dataclasses.fields(kind)
    else:
        return None
    return {field.name: getattr(value, field.name) for field in fields if field.repr is True and field.name[0] != "_"}


def _key(key: object) -> str:
    text = _or_note(key)
    return text if isinstance(text, str) else msgspec.json.encode(text).decode()
