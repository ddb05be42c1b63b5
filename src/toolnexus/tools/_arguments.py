"""Checking a call's arguments before the tool sees them."""

from typing import Any, Protocol

import msgspec

from .._base._errors import InvalidArguments


class Arguments(Protocol):
    def prepare(self, args: object) -> dict[str, Any]:
        """Check and convert. The result shares nothing mutable with `args`. Raises `InvalidArguments`."""

    def plain(self, prepared: dict[str, Any]) -> dict[str, Any]:
        """A fresh JSON copy of prepared arguments, for guardrails and approvals to judge."""


class SchemaArguments:
    """Arguments that a JSON Schema describes."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = schema

    def prepare(self, args: object) -> dict[str, Any]:
        import jsonschema

        try:
            jsonschema.validate(args, self._schema)
        except jsonschema.ValidationError as error:
            raise InvalidArguments(error.message) from None
        return self.plain(args)  # type: ignore[arg-type]

    def plain(self, prepared: dict[str, Any]) -> dict[str, Any]:
        return msgspec.to_builtins(prepared)  # type: ignore[no-any-return]


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
