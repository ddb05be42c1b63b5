"""A function's parameters as a tool's arguments."""

import builtins
import collections
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Union, get_args, get_origin

from .._values._errors import ConfigError, describe
from .._values._tool_context import ToolContext
from ._arguments import SchemaArguments, copy_object, refusal
from ._classes import local_names
from ._digits import may_lose_digits, with_digits
from ._hints import Hint, Mismatch, show_default
from ._pinning import as_shown, prepare_as_approved
from ._schemas import Schema, for_providers


def innermost(fn: Any) -> tuple[Any, set[str]]:
    """The callable under any partials and decorators, and the names that the partials have bound."""
    bound: set[str] = set()
    while isinstance(fn := inspect.unwrap(fn), functools.partial):
        bound.update(fn.keywords)
        fn = fn.func
    return fn, bound


class Signature:
    """Checks arguments by a function's hints, after `input_schema` if there is one. Raises `ConfigError`.

    `scope` holds the local names of the caller of `define_tool`, the last resort for an annotation in quotes.
    """

    def __init__(
        self, fn: Callable[..., Any], input_schema: Schema | None, notes: Mapping[str, str], scope: Mapping[str, Any]
    ) -> None:
        target, bound = innermost(fn)
        if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
            raise ConfigError("a generator cannot be a tool; return a value")
        try:
            parameters = inspect.signature(fn).parameters.values()
        except ValueError as error:
            raise ConfigError(f"{error}; wrap it in a function") from None
        self.contexts: list[str] = []
        self.positional = {p.name: p.default for p in parameters if p.kind is p.POSITIONAL_ONLY}
        self._hints: dict[str, Hint] = {}
        self._rest: Hint | None = None
        self._required: list[str] = []
        self._defaults: dict[str, Any] = {}
        self._declared = None if input_schema is None else SchemaArguments(input_schema)
        self._defs: dict[str, Schema] = {}
        self.schema: Schema = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
        resolve = resolver(target, scope)
        for parameter in parameters:
            if parameter.name not in bound:  # what the host has bound is neither shown nor open to the model
                try:
                    self._add(parameter, resolve, notes.get(parameter.name))
                except Exception as error:
                    raise ConfigError(f"parameter {parameter.name!r}: {describe(error)}") from error
        self._converts = any(not hint.exact for hint in (*self._hints.values(), self._rest) if hint)
        self._reserved = bound.union(self.contexts)
        self.schema["required"] = self._required.copy()
        if self._defs:
            self.schema["$defs"] = self._defs
        if input_schema is not None:
            self.schema = input_schema
            if offered := for_providers(input_schema)["properties"]:  # any other parameter is the host's own business
                self._defaults = {name: default for name, default in self._defaults.items() if name in offered}
            required = input_schema.get("required")
            for name in required if isinstance(required, list) and self._rest is None else ():
                if name not in self._hints:
                    raise ConfigError(f"input_schema requires {name!r}, but the function has no such parameter")

    def _add(self, parameter: inspect.Parameter, resolve: Callable[[Any], Any], note: str | None) -> None:
        name, default, bare = parameter.name, parameter.default, parameter.annotation is parameter.empty
        if parameter.kind is parameter.VAR_POSITIONAL:
            raise ConfigError("a model passes arguments by name, so it cannot fill *args; take a list")
        if bare and name == "self":
            raise ConfigError("define the tool from a bound method, as in define_tool(instance.method)")
        if (pydantic := sys.modules.get("pydantic.fields")) and isinstance(default, pydantic.FieldInfo):
            raise ConfigError("write Annotated[the_type, Field(...)] in place of a Field as the default")
        try:
            annotation = Any if bare else resolve(parameter.annotation)
            if (bare and name == "ctx") or _is_context(annotation):
                self.contexts.append(name)
                return
            hint = Hint(annotation)
            schema = hint.describe(self._defs)
        except (TypeError, NameError):
            if self._declared is None:
                raise
            hint, schema = Hint(Any), {}  # input_schema says all that is needed
        if parameter.kind is parameter.VAR_KEYWORD:
            self._rest = hint
            self.schema["additionalProperties"] = schema or True
            return
        if note:
            schema["description"] = note
        if default is parameter.empty:
            self._required.append(name)
        else:
            show_default(schema, default)
            self._defaults[name] = default
        self._hints[name] = hint
        self.schema["properties"][name] = schema

    def prepare(self, args: object, written: str = "") -> dict[str, Any]:
        given = copy_object(args) if self._declared is None else self._declared.prepare(args)
        if not (self._converts and may_lose_digits(written)):
            return self._converted(given)
        prepared = self._converted(copy_object(given))
        exact = with_digits(given, written, self.pinned(given, prepared))
        return prepared if exact == given else self._converted(exact)

    def _converted(self, prepared: dict[str, Any]) -> dict[str, Any]:
        """Convert the values in place."""
        problems = []
        for name in self._required:
            if name not in prepared:
                problems.append(f"missing required argument {name!r}")
        for name, value in prepared.items():
            hint = self._hints.get(name) or (None if name in self._reserved else self._rest)
            if hint is None:
                problems.append(f"unknown argument {name!r} (it takes {', '.join(self._hints) or 'none'})")
            elif type(value) is not hint.exact:
                try:
                    prepared[name] = hint.convert(value)
                except Mismatch as error:
                    # `limit: int = None` is shown to an approver as null, so null must be taken back.
                    if value is not None or self._defaults.get(name, ...) is not None:
                        problems.append(f"{name}{error.where}: {error}")
                except Exception as error:  # from a validator of the user's
                    problems.append(f"{name}: {describe(error)}")
        if problems:
            raise refusal(problems)
        return prepared

    def pinned(self, args: object, prepared: dict[str, Any] | None = None) -> dict[str, Any]:
        given = self.prepare(args) if prepared is None else prepared
        values = given | {name: default for name, default in self._defaults.items() if name not in given}
        try:
            return copy_object(as_shown(values, copy_object(args)))
        except (TypeError, RecursionError) as error:  # a validator has made a key that JSON cannot hold, or a cycle
            raise refusal([describe(error)]) from None

    def prepare_pinned(self, args: object, pinned: dict[str, Any]) -> dict[str, Any]:
        return prepare_as_approved(self.prepare, self.pinned, args, pinned)


def resolver(target: Any, scope: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Evaluates one annotation at a time, so that a return type that exists only for a type checker does no harm."""
    module = inspect.getmodule(target if inspect.isclass(target) else type(target))
    names = getattr(target, "__globals__", vars(module) if module else {})
    local = collections.ChainMap(local_names(target), names, vars(builtins), dict(scope), {"ToolContext": ToolContext})

    def resolve(annotation: Any) -> Any:
        holder = types.SimpleNamespace(__annotations__={"hint": annotation})
        return typing.get_type_hints(holder, names, dict(local), include_extras=True)["hint"]

    return resolve


def _is_context(hint: Any) -> bool:
    if get_origin(hint) in (Annotated, Union, types.UnionType):
        return any(map(_is_context, get_args(hint)))
    return hint is ToolContext
