"""Checking a call's arguments before the tool sees them."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, Protocol

from .._values._errors import InvalidArguments, describe
from .._values._json import to_plain
from ._pinning import require_approved
from ._schemas import decode_json_text

_MAX_PROBLEMS = 10
_MAX_PROBLEM_CHARS = 600


class Arguments(Protocol):
    def prepare(self, args: object, written: str = "") -> dict[str, Any]:
        """Check and convert. The result shares nothing mutable with `args`. Raises `InvalidArguments`.

        `written` is the JSON that `args` came from. A `Decimal` gets its digits from there, as a float loses some.
        """

    def pinned(self, args: object, prepared: dict[str, Any] | None = None) -> dict[str, Any]:
        """The JSON of the arguments as they will run, for guardrails and approvers. Raises `InvalidArguments`.

        Defaults are filled in, except those that hold a secret or have no JSON form. Give `prepared`, the result of
        `prepare(args)`, to describe those very values: a default factory gives another one each time.
        """

    def prepare_pinned(self, args: object, pinned: dict[str, Any]) -> dict[str, Any]:
        """Like `prepare`, but with exactly the values that `pinned(args)` once gave, perhaps under older code.

        Raises `InvalidArguments` if the tool would now run with anything else.
        """


def copy_object(args: object) -> dict[str, Any]:
    """A JSON copy of arguments, which must be an object."""
    if not isinstance(args, dict):
        raise InvalidArguments(f"expected a JSON object with the arguments by name, got {type(args).__name__}")
    try:
        copy: dict[str, Any] = to_plain(args)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArguments(describe(error)) from None
    return copy


def refusal(problems: Iterable[str]) -> InvalidArguments:
    """Make one error from the first few problems. A long problem loses its middle, where the bad value is quoted."""
    half = _MAX_PROBLEM_CHARS // 2
    return InvalidArguments(
        "; ".join(
            text if len(text) <= _MAX_PROBLEM_CHARS else f"{text[:half]} ... {text[-half:]}"
            for text in itertools.islice(problems, _MAX_PROBLEMS)
        )
    )


class SchemaArguments:
    """Arguments that a JSON Schema describes.

    With `checked_later`, a schema that cannot be used here lets them pass, for an MCP server to judge.
    """

    def __init__(self, schema: dict[str, Any], *, checked_later: bool = False) -> None:
        self._schema = schema
        self._checked_later = checked_later

    @functools.cached_property
    def _validator(self) -> Any:
        import jsonschema
        import referencing

        dialect = jsonschema.validators.validator_for(self._schema, jsonschema.Draft202012Validator)
        dialect.check_schema(self._schema)
        # Without a registry of its own, a validator downloads whatever a $ref names.
        return dialect(self._schema, registry=referencing.Registry())

    def prepare(self, args: object, written: str = "") -> dict[str, Any]:
        copy = copy_object(args)
        try:
            if errors := self._errors(copy):
                copy = decode_json_text(copy, self._schema)
                errors = self._errors(copy)
        except Exception as error:
            if self._checked_later:
                return dict(decode_json_text(copy, self._schema))
            raise refusal([f"the tool's input_schema {_unusable(error)}"]) from None
        if errors:
            raise refusal(map(_locate, errors))
        return copy

    def pinned(self, args: object, prepared: dict[str, Any] | None = None) -> dict[str, Any]:
        # A `default` in a schema is only a remark: the tool is not given it.
        return self.prepare(args) if prepared is None else copy_object(prepared)

    def prepare_pinned(self, args: object, pinned: dict[str, Any]) -> dict[str, Any]:
        return require_approved(self.prepare(pinned), pinned)

    def _errors(self, args: dict[str, Any]) -> list[Any]:
        return list(itertools.islice(self._validator.iter_errors(args), _MAX_PROBLEMS))


def _unusable(error: Exception) -> str:
    from jsonschema import SchemaError
    from referencing.exceptions import Unresolvable

    if isinstance(error, SchemaError):
        return f"is invalid at {error.json_path}: {error.message}"
    if isinstance(error, Unresolvable):
        return f"does not hold its $ref {error.ref!r}, and remote references are not fetched"
    return f"cannot be used: {describe(error)}"


def _locate(error: Any) -> str:
    from jsonschema.exceptions import best_match

    error = best_match([error])  # the branch of an anyOf that came nearest
    where = error.json_path.removeprefix("$").removeprefix(".")
    return f"{where}: {error.message}" if where else str(error.message)
