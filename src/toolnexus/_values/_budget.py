"""The caps that a user can set."""

from decimal import Decimal
from typing import Any

import attrs
import msgspec

from ._errors import ConfigError


def _cap(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if value is None:
        return
    kinds = (int, float) if field.name == "max_wall_ms" else (int,)
    least = 1 if field.name in ("max_concurrent", "max_depth") else 0
    if isinstance(value, bool) or not isinstance(value, kinds) or not least <= value < float("inf"):
        raise ConfigError(f"Budget.{field.name} must be None or a whole number from {least} up, not {value!r}")


def _dollars(value: float | Decimal | None) -> Decimal | None:
    """Convert an amount to the decimal that was written, so that 0.1 is exactly a tenth."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise ConfigError(f"Budget.max_cost_usd must be None or a number of dollars, not {value!r}")
    if not (dollars := Decimal(str(value))).is_finite() or dollars < 0:
        raise ConfigError(f"Budget.max_cost_usd must be None or a number of dollars from 0 up, not {value!r}")
    return dollars


@attrs.frozen(kw_only=True)
class Budget:
    """Caps on a handle and its subtree. A field left as `None` keeps its default."""

    max_turns: int | None = attrs.field(default=None, validator=_cap)
    max_tokens: int | None = attrs.field(default=None, validator=_cap)
    max_tool_calls: int | None = attrs.field(default=None, validator=_cap)
    max_wall_ms: float | None = attrs.field(default=None, validator=_cap)
    max_children: int | None = attrs.field(default=None, validator=_cap)
    max_concurrent: int | None = attrs.field(default=None, validator=_cap)
    max_depth: int | None = attrs.field(default=None, validator=_cap)
    max_cost_usd: Decimal | None = attrs.field(default=None, converter=_dollars)


NO_BUDGET = Budget()


def check_budget(budget: object) -> Budget:
    """Check a budget that the host passed. `None` becomes the empty budget."""
    if budget is None:
        return NO_BUDGET
    if not isinstance(budget, Budget):
        raise ConfigError(f"budget must be a Budget, not {type(budget).__name__}")
    return budget


def fields_set(budget: Budget) -> dict[str, Any]:
    return {name: value for name in attrs.fields_dict(Budget) if (value := getattr(budget, name)) is not None}


def tighter(a: Budget, b: Budget) -> Budget:
    """Combine two budgets by taking the smaller value of each field."""
    return _merge(a, b, min)


def added(a: Budget, b: Budget) -> Budget:
    """The sum of each field."""
    return _merge(a, b, sum)


def _merge(a: Budget, b: Budget, pick: Any) -> Budget:
    if a is NO_BUDGET or b is NO_BUDGET:
        return b if a is NO_BUDGET else a
    fields = {}
    for name in attrs.fields_dict(Budget):
        values = [value for value in (getattr(a, name), getattr(b, name)) if value is not None]
        fields[name] = pick(values) if values else None
    return Budget(**fields)


class Estimate(msgspec.Struct, frozen=True, gc=False):
    """What a call will cost, or has. `usd` is `None` where the model has no price."""

    tokens: int
    usd: Decimal | None = None
