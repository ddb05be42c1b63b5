"""Reading the arguments of a call."""

from typing import Any

import msgspec

from .._journal._state import Call
from .._values._errors import InvalidArguments

MAX_DEPTH = 100
_TOO_DEEP = f"they are nested more than {MAX_DEPTH} levels deep; send something flatter"


def decode(arguments: str) -> dict[str, Any]:
    """Raises `InvalidArguments`. Nothing at all means no arguments, but broken JSON never does."""
    try:
        args = msgspec.json.decode(arguments) if arguments.strip() else {}
        if isinstance(args, str) and args.lstrip().startswith("{"):  # some models encode the object twice
            args = msgspec.json.decode(args)
    except RecursionError:
        raise InvalidArguments(_TOO_DEEP) from None
    except ValueError as error:
        raise InvalidArguments(f"they are not valid JSON ({error}); send one JSON object") from None
    if len(arguments) > 2 * MAX_DEPTH and isinstance(args, dict | list) and _too_deep(args):
        raise InvalidArguments(_TOO_DEEP)
    if not isinstance(args, dict):
        raise InvalidArguments(f"they must be a JSON object, not {arguments:.40}")
    return args


def _too_deep(args: object) -> bool:
    level: list[Any] = [args]
    for _ in range(MAX_DEPTH):
        values = (value for box in level for value in (box.values() if isinstance(box, dict) else box))
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return False
    return True


def shown(call: Call) -> dict[str, Any]:
    """A copy of a call's arguments for the host. Ones that cannot be read show as none."""
    try:
        return decode(call.arguments) if call.args is None else dict(msgspec.to_builtins(call.args))
    except InvalidArguments:
        return {}


def summary(call: Call) -> dict[str, Any]:
    """A finished call, as a completion gate and the classic client list it."""
    assert call.result is not None
    return {
        "id": call.id,
        "name": call.name,
        "args": shown(call),
        "output": call.result.output,
        "is_error": call.result.is_error,
        "metadata": call.result.metadata,
    }
