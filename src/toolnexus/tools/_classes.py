"""What a class or a function declares: its fields, and the local names that its quoted hints may use."""

import dataclasses
import inspect
import typing
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import attrs
import msgspec


class Field(NamedTuple):
    name: str
    keyword: str  # what the constructor calls it
    hint: Any
    required: bool
    default: Any = None


def local_names(target: Any) -> dict[str, Any]:
    """The variables of the functions around the definition of `target`, as far as those are still running."""
    path = getattr(target, "__qualname__", type(target).__qualname__)
    names: dict[str, Any] = {}
    frame = inspect.currentframe() if "<locals>" in path else None
    while frame:
        if path.startswith(f"{frame.f_code.co_qualname}.") and frame.f_globals.get("__name__") == target.__module__:
            names = {**frame.f_locals, **names}
        frame = frame.f_back
    return names


def has_fields(hint: Any) -> bool:
    return isinstance(hint, type) and (attrs.has(hint) or dataclasses.is_dataclass(hint) or _is_typed_dict(hint))


def fields_of(cls: Any) -> list[Field]:
    """The fields that the constructor takes. Raises `NameError` for a quoted hint that names nothing."""
    local = None
    if "<locals>" in cls.__qualname__:
        nested = {name: value for name, value in vars(cls).items() if isinstance(value, type)}
        local = {**local_names(cls), cls.__name__: cls, **nested}
    hints = typing.get_type_hints(cls, localns=local, include_extras=True)
    if _is_typed_dict(cls):
        return [_key(name, hint, name in cls.__required_keys__) for name, hint in hints.items()]
    if attrs.has(cls):
        return [
            Field(f.name, f.alias, hints.get(f.name, f.type or Any), f.default is attrs.NOTHING, f.default)
            for f in attrs.fields(cls)
            if f.init
        ]
    if any(isinstance(hint, dataclasses.InitVar) for hint in hints.values()):
        raise TypeError(f"{cls.__name__} has an InitVar, which no guardrail could see")
    return [
        Field(f.name, f.name, hints[f.name], f.default is f.default_factory is dataclasses.MISSING, f.default)
        for f in dataclasses.fields(cls)
        if f.init
    ]


def hides_a_field(value: Any) -> bool:
    """Whether anything in the value keeps a field out of its repr, as an `LLM` does its key."""
    kind: Any = type(value)
    fields: Any = ()
    if isinstance(value, dict | list | tuple | set | frozenset):
        return any(map(hides_a_field, value.values() if isinstance(value, dict) else value))
    if attrs.has(kind):
        fields = attrs.fields(kind)
    elif dataclasses.is_dataclass(kind):
        fields = dataclasses.fields(kind)
    return any(field.repr is not True or hides_a_field(getattr(value, field.name)) for field in fields)


def _is_typed_dict(cls: type) -> bool:
    return hasattr(cls, "__required_keys__")  # typing.is_typeddict does not know that of typing_extensions


def _key(name: str, hint: Any, required: bool) -> Field:
    """A TypedDict's own list of required keys is wrong where the hints are quoted."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        inner = _key(name, args[0], required)
        return inner._replace(hint=Annotated[inner.hint, *args[1:]])
    marks = {"Required": True, "NotRequired": False, "ReadOnly": required}
    if (mark := getattr(origin, "__name__", None)) in marks:
        return _key(name, args[0], marks[mark])
    return Field(name, name, hint, required)


def refuse_constructors(shape: object, seen: set[int]) -> None:
    """Raise `TypeError` where msgspec would fill in a class that needs its constructor, which msgspec never calls."""
    if id(shape) in seen:
        return
    seen.add(id(shape))
    if isinstance(shape, msgspec.inspect.DataclassType):
        cls = get_origin(shape.cls) or shape.cls
        fields: Any = attrs.fields(cls) if attrs.has(cls) else dataclasses.fields(cls)
        if any(not field.init or getattr(field, "converter", None) for field in fields):
            raise TypeError(
                f"{cls.__name__} has a converter or an init=False field, "
                "so it cannot be generic, or be inside a generic class, NamedTuple, Struct or type alias"
            )
    if isinstance(shape, msgspec.Struct | tuple):
        for part in shape if isinstance(shape, tuple) else msgspec.structs.astuple(shape):
            refuse_constructors(part, seen)
