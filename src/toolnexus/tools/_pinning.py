"""Shows a call's arguments as they will run, and makes sure that the call runs with exactly those.

`as_shown` turns the converted values back into JSON, so it shows what defaults, factories and validators made of the
model's arguments. An approval may come days later, to new code. `prepare_as_approved` then looks for an input that
converts to the same JSON. It compares the result and trusts no input, so a validator that would change a value a
second time cannot get past it.
"""

import dataclasses
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import msgspec

from .._values._errors import InvalidArguments
from .._values._json import to_json, to_plain
from ._classes import hides_a_field

_ABSENT: Any = object()
_SCALARS = (str, int, float, bool, type(None))
_MAX_CHANGES_NAMED = 5


def may_show(default: object) -> bool:
    """Whether a default has a JSON form, as a sentinel or infinity has not, and holds no secret."""
    try:
        if hides_a_field(default):
            return False
        json.dumps(to_plain(default), allow_nan=False)
        return not _holds_secret(default)
    except (TypeError, ValueError, RecursionError):
        return False


def _holds_secret(value: Any) -> bool:
    if hasattr(value, "get_secret_value"):
        return True
    if (fields := _fields(value)) is not None:
        return any(map(_holds_secret, fields.values()))
    return isinstance(value, list | tuple | set | frozenset | deque) and any(map(_holds_secret, value))


def as_shown(value: Any, given: Any) -> Any:
    """The JSON of a converted value. `given` is the JSON that it came from: whatever is not in that is a default."""
    if type(value) in _SCALARS:
        return value
    if getattr(value, "__pydantic_root_model__", False):
        return as_shown(value.root, given) if given is not _ABSENT or may_show(value.root) else _ABSENT
    if (fields := _fields(value)) is not None:
        if isinstance(value, msgspec.Struct) and value.__struct_config__.array_like:
            return _items_as_shown(fields.values(), given)
        sources = _container(given, dict)
        # pydantic knows what was given under any alias.
        also_given = {_input_name(value, name) for name in getattr(value, "model_fields_set", ())}
        pairs = (
            (key, as_shown(item, sources.get(key, _ABSENT)))
            for key, item in fields.items()
            if key in sources or key in also_given or may_show(item)
        )
        return {key: item for key, item in pairs if item is not _ABSENT}
    if isinstance(value, set | frozenset):  # in one order, since each process has its own
        return sorted((item for item in (as_shown(m, _ABSENT) for m in value) if item is not _ABSENT), key=to_json)
    if isinstance(value, list | tuple | deque):
        return _items_as_shown(value, given)
    try:
        return to_plain(value)
    except (TypeError, ValueError):  # a converter has made something that JSON cannot hold
        return given


def _items_as_shown(items: Iterable[Any], given: Any) -> list[Any]:
    sources, shown = _container(given, list), []
    for index, item in enumerate(items):
        source = sources[index] if index < len(sources) else _ABSENT
        if given is not _ABSENT and source is _ABSENT and not may_show(item):
            break  # a NamedTuple's default, which cannot be skipped without moving those after it
        plain = as_shown(item, source)
        shown.append(None if plain is _ABSENT else plain)
    return shown


def _container(given: Any, kind: type) -> Any:
    if isinstance(given, str):  # it came as JSON text
        try:
            given = msgspec.json.decode(given)
        except (ValueError, RecursionError):
            return kind()
    return given if isinstance(given, kind) else kind()


def _fields(value: Any) -> dict[str, Any] | None:
    """The parts of an object that a caller can give, under the names that a caller uses. `None` for other values.

    An object's own way to serialise itself will not do: it may omit, rename or mask a field.
    """
    kind: Any = type(value)
    if isinstance(value, Mapping):
        return dict(zip(to_plain(dict.fromkeys(value)), value.values(), strict=True))
    if isinstance(value, msgspec.Struct):
        config = value.__struct_config__
        tag = {config.tag_field: config.tag} if config.tag_field else {}
        return tag | dict(zip(kind.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))
    if hasattr(kind, "model_fields"):
        names, extra = list(kind.model_fields), value.model_extra or {}
    elif attrs.has(kind):
        names, extra = [f.name for f in attrs.fields(kind) if f.init and not f.name.startswith("_")], {}
    elif dataclasses.is_dataclass(kind):
        names, extra = [f.name for f in dataclasses.fields(kind) if f.init], {}
    else:
        return None
    # An extra key that is spelled like a field must not stand in for it.
    return extra | {_input_name(value, name): getattr(value, name) for name in names}


def _input_name(value: Any, name: str) -> str:
    kind = type(value)
    field = (getattr(kind, "model_fields", None) or getattr(kind, "__pydantic_fields__", {})).get(name)
    alias = field.validation_alias if field else None
    return next((choice for choice in getattr(alias, "choices", [alias]) if isinstance(choice, str)), name)


def prepare_as_approved(
    prepare: Callable[[Any], dict[str, Any]],
    show: Callable[[Any, dict[str, Any]], dict[str, Any]],
    args: object,
    approved: dict[str, Any],
) -> dict[str, Any]:
    """Prepare a call so that `show` gives `approved` for it, or raise `InvalidArguments`."""
    # The model's own arguments come first, and then those with as little added as will do. That way a validator
    # gets the input that it got before, and pydantic still knows which fields were left unset.
    inputs = [args, approved]
    problem = ""
    for attempt, given in enumerate(inputs):
        try:
            prepared = prepare(given)
        except InvalidArguments as error:
            problem = problem or str(error)
            continue
        now = show(given, prepared)
        if not (changes := list(_changes(approved, now, ""))):
            return prepared
        if attempt == 0:
            inputs.insert(1, _restored(args, now, approved))
        if attempt < 2:
            problem = "; ".join(changes[:_MAX_CHANGES_NAMED])
    raise _not_as_approved(problem)


def require_approved(prepared: dict[str, Any], approved: dict[str, Any]) -> dict[str, Any]:
    """For arguments that are plain JSON, with no defaults: return them if they are the approved ones."""
    if changes := list(_changes(approved, prepared, "")):
        raise _not_as_approved("; ".join(changes[:_MAX_CHANGES_NAMED]))
    return prepared


def _not_as_approved(problem: str) -> InvalidArguments:
    return InvalidArguments(
        f"the tool can no longer run with the arguments that were approved ({problem}), so it did not run; "
        "call it again to ask for a new approval"
    )


def _restored(given: Any, now: Any, approved: Any) -> Any:
    """`given`, with the approved value put in wherever it now leads to another."""
    if given is not _ABSENT and not any(_changes(approved, now, "")):
        return given
    if isinstance(approved, dict) and isinstance(now, dict) and given is not _ABSENT:
        sources = _container(given, dict)
        changed = (key for key in approved if key in now and any(_changes(approved[key], now[key], "")))
        restored: Any = sources | {
            key: _restored(sources.get(key, _ABSENT), now[key], approved[key]) for key in changed
        }
        return restored
    if isinstance(approved, list) and isinstance(now, list) and len(approved) == len(now):
        sources = _container(given, list)
        return [*map(_restored, sources, now, approved), *approved[len(sources) :]]
    return approved


def _changes(approved: Any, now: Any, where: str) -> Iterator[str]:
    if isinstance(approved, dict) and isinstance(now, dict):
        for key in approved | now:
            yield from _changes(approved.get(key, _ABSENT), now.get(key, _ABSENT), f"{where}.{key}".removeprefix("."))
    elif isinstance(approved, list) and isinstance(now, list) and len(approved) == len(now):
        for index, pair in enumerate(zip(approved, now, strict=True)):
            yield from _changes(*pair, f"{where}[{index}]")
    elif approved is _ABSENT:
        yield f"{where} is new"
    elif now is _ABSENT:
        yield f"{where} is gone"
    elif approved != now or isinstance(approved, bool) != isinstance(now, bool):
        yield f"{where} would not be {to_json(approved):.80}"
