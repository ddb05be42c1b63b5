"""An agent's typed answer, as the arguments of its `final_result` tool."""

import contextlib
from typing import Any

import msgspec

from .._values._errors import ConfigError, InvalidArguments, describe
from .._values._json import to_json, to_plain
from ._arguments import SchemaArguments, _unusable, copy_object, refusal
from ._digits import may_lose_digits, with_digits
from ._hints import Hint, Mismatch
from ._pinning import as_shown
from ._schemas import Schema, for_providers


class OutputType:
    """A type, or a JSON Schema as a dict. One that is no object is wrapped as `{value}`.

    Raises `ConfigError` for a type that has no JSON Schema, and for a schema that is invalid.
    """

    def __init__(self, type: Any) -> None:
        self.type = type
        defs: dict[str, Schema] = {}
        try:
            self._hint = _BySchema(type) if isinstance(type, dict) else Hint(type)
            schema = self._hint.describe(defs)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"output must be a type with a JSON Schema, not {type!r}: {describe(error)}") from error
        self.is_wrapped = schema.get("type") != "object"
        if self.is_wrapped:
            schema = {"type": "object", "properties": {"value": schema}, "required": ["value"]}
            schema["additionalProperties"] = False
        self.schema: Schema = for_providers({**schema, "$defs": defs} if defs else schema)

    def accept(self, args: object, written: str = "") -> str:
        """The JSON of the value that `args` holds, which came from the JSON `written`. Raises `InvalidArguments`."""
        given: Any = copy_object(args)
        if self.is_wrapped:
            if given.keys() != {"value"}:
                raise InvalidArguments("expected exactly one argument, 'value'")
            given = given["value"]
        try:
            value = self._hint.convert(given)
            if may_lose_digits(written):
                shown = as_shown(value, given)
                exact = with_digits(args, written, {"value": shown} if self.is_wrapped else shown)
                if exact != args:
                    return self.accept(exact)
            with contextlib.suppress(ValueError, TypeError):
                if self.value(text := to_json(to_plain(value))) == value:
                    return text
            return to_json(given)  # a validator that changes the value must not be applied twice
        except InvalidArguments:
            raise
        except Mismatch as error:
            where = f"value{error.where}" if self.is_wrapped else error.where.removeprefix(".")
            raise refusal([f"{where}: {error}".removeprefix(": ")]) from None
        except Exception as error:  # from a validator of the user's
            raise refusal([describe(error)]) from None

    def value(self, text: str) -> Any:
        """The typed value of a text from `accept`."""
        return self._hint.convert(msgspec.json.decode(text))


class _BySchema:
    """Stands in for a `Hint` where the output is a JSON Schema of an object. The value is plain JSON."""

    def __init__(self, schema: Schema) -> None:
        self._schema = {"type": "object", **schema}
        if self._schema["type"] != "object":
            raise ConfigError("an output's JSON Schema must be of type 'object': put the value under a property")
        self._arguments = SchemaArguments(self._schema)
        try:
            self._arguments._errors({})
        except Exception as error:
            raise ConfigError(f"the output's JSON Schema {_unusable(error)}") from None

    def describe(self, defs: dict[str, Schema]) -> Schema:
        return self._schema

    def convert(self, value: Any) -> Any:
        return self._arguments.prepare(value)
