"""A type hint as a JSON Schema and as a converter. msgspec does most of it, and pydantic does it for its own types."""

import enum
import functools
import inspect
import json
import operator
import pathlib
import types
from collections.abc import Callable, Collection, Iterable
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import attrs
import msgspec

from .._values._json import to_json, to_plain
from ._classes import fields_of, has_fields, refuse_constructors
from ._pinning import may_show
from ._schemas import Schema, decode_json_text

_SCALARS = {str: "string", int: "integer", bool: "boolean"}
_DEFS = "#/$defs/"
_AT = " - at `$"  # how msgspec says where an error is


class Mismatch(ValueError):
    """A value does not fit its hint. `where` is the path inside the value, such as `.items[0]`."""

    def __init__(self, message: str, where: str = "") -> None:
        super().__init__(message)
        self.where = where


class Hint:
    """One type hint's schema and converter. Raises `TypeError` or `NameError` for a hint that JSON cannot fill."""

    __slots__ = ("_described", "_shape", "_type", "exact")

    def __init__(self, hint: Any, classes: "dict[type, _Custom] | None" = None) -> None:
        """`classes` are those that the hint around this one has met, which lets a class refer to itself."""
        self._type = _adapt(hint, {} if classes is None else classes)
        # A value of exactly this type needs neither a check nor a copy.
        self.exact = hint if isinstance(hint, type) and hint in _SCALARS else None
        self._shape = msgspec.inspect.type_info(self._type)
        refuse_constructors(self._shape, set())
        self._described: tuple[Schema, Schema] | None = None

    def describe(self, defs: dict[str, Schema]) -> Schema:
        """Return the `schema` of a whole argument, and keep it so that `convert` can decode JSON that comes as text."""
        schema = self.schema(defs)
        self._described = schema, {"$defs": defs}
        return schema

    def schema(self, defs: dict[str, Schema]) -> Schema:
        """References are written out, since many models cannot follow them. Recursive ones are added to `defs`."""
        if self.exact:
            return {"type": _SCALARS[self.exact]}
        hook = functools.partial(_custom_schema, defs=defs)
        return _inline(msgspec.json.schema(self._type, schema_hook=hook), defs)

    def convert(self, value: Any) -> Any:
        """Turn plain JSON into the hinted type, or raise `Mismatch`."""
        try:
            converted = msgspec.convert(value, self._type, strict=False, str_keys=True, dec_hook=_custom_value)
        except msgspec.ValidationError as error:
            decoded = decode_json_text(value, *self._described) if self._described else value
            if decoded is not value and decoded != value:  # NaN is not equal to itself
                return self.convert(decoded)
            message, *path = str(error).split(_AT)  # a class inside has added its part first
            raise Mismatch(message, "".join(part.removesuffix("`") for part in reversed(path))) from None
        _check_faithful(value, self._shape, "")
        return converted


def show_default(schema: Schema, default: object) -> None:
    """Put a default in its schema, unless it has no JSON, as a sentinel or a factory, or holds a secret."""
    if default is not None and may_show(default) and to_json(plain := to_plain(default)) == to_json(default):
        schema["default"] = plain  # to_json also masks a secret in a field that no caller can give


class _Custom(type):
    """Stands in a hint for what msgspec cannot do, with a schema and a converter of its own."""

    schema: Callable[[dict[str, Schema]], Schema]
    convert: Callable[[Any], Any]

    def __instancecheck__(cls, instance: object) -> bool:
        return True  # msgspec asks this of what a hook returns


def _adapt(hint: Any, classes: dict[type, _Custom]) -> Any:
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        if any(type(note).__module__.startswith(("pydantic", "annotated_types")) for note in args[1:]):
            return _by_pydantic(hint)
        notes = [msgspec.Meta(description=note) if isinstance(note, str) else note for note in args[1:]]
        return Annotated[_adapt(args[0], classes), *notes]
    if origin in (Union, types.UnionType):
        # In `str | Callable`, as for a key, a model can give the text. The function is the host's to give.
        if (data := tuple(each for each in args if (get_origin(each) or each) is not Callable)) not in (
            (),
            (types.NoneType,),
        ):
            args = data
        union = functools.reduce(operator.or_, (_adapt(member, classes) for member in args))
        try:
            msgspec.json.Decoder(union)
        except TypeError:  # it takes only unions whose members differ in their JSON type
            return _first_that_fits([Hint(member, classes) for member in args])
        return union
    if hasattr(hint, "__pydantic_validator__"):
        return _by_pydantic(hint)
    if origin is Literal or isinstance(hint, enum.EnumType):
        try:
            msgspec.json.Decoder(hint)
        except TypeError:  # it takes only strings and integers
            return _one_of(args or list(hint))
        return hint
    if has_fields(hint):
        return classes.get(hint) or _by_constructor(hint, classes)
    if (origin or hint) is Iterable:
        hint = origin = list
    if args and origin.__module__ in ("builtins", "collections.abc"):
        return origin[tuple(_adapt(member, classes) for member in args)]
    return hint


def _one_of(choices: Iterable[Any]) -> _Custom:
    pairs = [(to_plain(choice), choice) for choice in choices]
    allowed = [plain for plain, _ in pairs]

    def convert(value: Any) -> Any:
        for plain, choice in pairs:
            if plain == value and isinstance(plain, bool) == isinstance(value, bool):
                return choice
        raise ValueError(f"Expected one of {to_json(allowed)}")

    return _Custom("Choice", (), {"schema": lambda defs: {"enum": allowed.copy()}, "convert": convert})


def _by_constructor(cls: type, classes: dict[type, _Custom]) -> _Custom:
    """Convert a dataclass, attrs class or TypedDict. msgspec would skip the constructor, and supports fewer hints."""
    name, fields = cls.__name__, {field.name: field for field in fields_of(cls)}
    required = [key for key, field in fields.items() if field.required]
    if any(_private(cls, key) for key in required):
        raise TypeError(f"{name} has a private attribute with no default, which no guardrail could see")
    describing = recursive = False

    def convert(value: Any) -> Any:
        given = {}
        for key, item in msgspec.convert(value, dict).items():
            _check_key(cls, key, fields, "")
            try:
                given[fields[key].keyword] = hints[key].convert(item)
            except Mismatch as error:
                raise ValueError(f"{error}{_AT}.{key}{error.where}`") from None
        for key in required:
            if key not in value:
                raise ValueError(f"Object missing required field `{key}`")
        return cls(**given)

    def schema(defs: dict[str, Schema]) -> Schema:
        nonlocal describing, recursive
        if describing:
            recursive = True
            return {"$ref": _DEFS + name}
        describing = True
        properties = {key: hint.schema(defs) for key, hint in hints.items() if not _private(cls, key)}
        describing = False
        for key, part in properties.items():
            if not fields[key].required:
                show_default(part, fields[key].default)
        own: Schema = {"title": name, "type": "object", "properties": properties, "required": required.copy()}
        if cls.__doc__ and not cls.__doc__.startswith(f"{name}("):  # which is what `dataclass` makes up
            own["description"] = inspect.cleandoc(cls.__doc__)
        if recursive:
            defs[name] = own.copy()
        return own

    classes[cls] = _Custom(name, (), {"schema": schema, "convert": convert})
    hints = {key: Hint(field.hint, classes) for key, field in fields.items()}
    return classes[cls]


def _first_that_fits(members: list[Hint]) -> _Custom:
    def convert(value: Any) -> Any:
        problems = []
        for member in sorted(members, key=lambda member: member.exact is not type(value)):
            try:
                return member.convert(value)
            except Mismatch as error:
                problems.append(f"{error} {error.where}".strip())
        raise ValueError(f"fits none of the alternatives ({' | '.join(problems)})")

    def schema(defs: dict[str, Schema]) -> Schema:
        return {"anyOf": [member.schema(defs) for member in members]}

    return _Custom("Union", (), {"schema": schema, "convert": convert})


def _by_pydantic(hint: Any) -> _Custom:
    import pydantic

    adapter = pydantic.TypeAdapter(hint)

    def convert(value: Any) -> Any:
        try:
            converted = adapter.validate_json(to_json(value))  # as JSON, or a strict model would refuse dates
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}".removeprefix(": ") for e in error.errors())
            raise ValueError(", ".join(problems)) from None
        json.dumps(to_plain(converted), allow_nan=False)  # raises for "nan", which pydantic takes for a float
        return converted

    return _Custom("Pydantic", (), {"schema": lambda defs: _inline(adapter.json_schema(), defs), "convert": convert})


@functools.lru_cache(256)
def _custom(cls: type) -> _Custom:
    if isinstance(cls, _Custom):
        return cls
    if issubclass(cls, pathlib.PurePath):
        return _Custom("Path", (), {"schema": lambda defs: {"type": "string"}, "convert": cls})
    if hasattr(cls, "__get_pydantic_core_schema__"):
        return _by_pydantic(cls)
    if cls is object:
        return _Custom("Anything", (), {"schema": lambda defs: {"title": "Any"}, "convert": lambda value: value})
    raise TypeError(f"{cls.__name__} cannot be made from JSON; use a dataclass, attrs class, TypedDict or model")


def _custom_schema(cls: type, defs: dict[str, Schema]) -> Schema:
    return _custom(cls).schema(defs)


def _custom_value(cls: type, value: Any) -> Any:
    return _custom(cls).convert(value)


def _inline(schema: Schema, defs: dict[str, Schema]) -> Schema:
    local = schema.pop("$defs", {})

    def walk(node: Any, inside: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [walk(item, inside) for item in node]
        if not isinstance(node, dict):
            return node
        node = {key: walk(value, inside) for key, value in node.items()}
        if "propertyName" in node:  # a discriminator, whose mapping points at what is now written out
            node.pop("mapping", None)
        name = str(node.get("$ref")).removeprefix(_DEFS)
        if name not in local:
            return node
        if name not in inside:
            del node["$ref"]
            return {**walk(local[name], (*inside, name)), **node}
        if name not in defs:
            defs[name] = {}
            defs[name] = walk(local[name], (name,))
        return node

    inlined: Schema = walk(schema, ())
    return inlined


def _private(cls: type, key: str) -> bool:
    return key.startswith("_") and attrs.has(cls)  # msgspec would hide it from guardrails


def _check_key(cls: type, key: str, fields: Collection[str], where: str) -> None:
    if key not in fields:
        known = ", ".join(name for name in fields if not _private(cls, name))
        raise Mismatch(f"unknown field {key!r}; the fields are {known}", where)
    if _private(cls, key):
        raise Mismatch(f"the private attribute {key!r} cannot be given", where)


def _check_faithful(value: Any, shape: Any, where: str) -> None:
    """Refuse what msgspec lets by: a field that it would drop, and "nan", which no guardrail could compare."""
    info = msgspec.inspect
    match shape, value:
        case info.Metadata(), _:
            _check_faithful(value, shape.type, where)
        case info.UnionType(), _:
            if not (isinstance(value, str) and any(isinstance(member, info.StrType) for member in shape.types)):
                for member in shape.types:
                    _check_faithful(value, member, where)
        case info.FloatType() | info.DecimalType(), str() | float():
            if str(value).strip().lower().lstrip("+-").startswith(("nan", "snan", "inf")):
                raise Mismatch("Expected a finite number", where)
        case info.DataclassType() | info.TypedDictType(), dict():
            fields = {field.encode_name: field.type for field in shape.fields}
            for key, item in value.items():
                _check_key(shape.cls, key, fields, where)
                _check_faithful(item, fields[key], f"{where}.{key}")
        case info.StructType(), dict():
            for field in shape.fields:
                _check_faithful(value.get(field.encode_name), field.type, f"{where}.{field.encode_name}")
        case info.DictType(), dict():
            for key, item in value.items():
                _check_faithful(item, shape.value_type, f"{where}.{key}")
        case info.CollectionType(), list():
            for index, item in enumerate(value):
                _check_faithful(item, shape.item_type, f"{where}[{index}]")
        case info.NamedTupleType(), list():
            for index, (item, field) in enumerate(zip(value, shape.fields, strict=False)):
                _check_faithful(item, field.type, f"{where}[{index}]")
        case info.TupleType(), list():
            for index, (item, member) in enumerate(zip(value, shape.item_types, strict=False)):
                _check_faithful(item, member, f"{where}[{index}]")
