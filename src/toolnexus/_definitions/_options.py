"""The options that `AgentRuntime`, `Agent.run`, `Agent.stream` and `Agent.as_tool` take alike."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import msgspec

from .._values._allowance import Allowance, check_allowances, check_store_keeps_allowances
from .._values._budget import NO_BUDGET, Budget, check_budget
from .._values._errors import ConfigError, refuse_unknown
from .._values._results import Request
from ..models import LLM
from ..models._llm import as_llm
from ..models._resolve import check_transport
from ..stores._protocol import Store
from ._definition import Callback, Hooks, check_callback, check_functions, check_hooks

if TYPE_CHECKING:
    from ..stores._backend import Backend


class RunOptions(TypedDict, total=False):
    """The keyword options of a runtime, which docs/api.md describes.

    Passing `None` is the same as omitting an option.
    """

    llm: LLM | Mapping[str, Any] | None
    transport: Any
    in_process: Callable[[dict[str, Any]], Any] | None
    hooks: Any
    on_metric: Callable[[dict[str, Any]], Any] | None
    wait_for: Callable[[Request], Any] | None
    guardrails: Sequence[Callable[[dict[str, Any]], Any]] | None
    on_input: Sequence[Callable[[dict[str, Any]], Any]] | None
    on_output: Sequence[Callable[[dict[str, Any]], Any]] | None
    on_budget: Callable[[dict[str, Any]], Any] | None
    budget: Budget | None
    allowances: Sequence[Allowance] | None
    deps: Any
    inbox_cap: int | None
    max_concurrent_turns: int | None
    shutdown_ms: float | None
    keep_closed: int | None
    max_tool_output_chars: int | None
    store: Store | None
    run_id: str | None


class Options(msgspec.Struct, frozen=True):
    llm: LLM | None = None
    transport: Any = None
    in_process: Callback | None = None
    hooks: Hooks | None = None
    on_metric: Callback | None = None
    wait_for: Callback | None = None
    guardrails: tuple[Callback, ...] = ()
    on_input: tuple[Callback, ...] = ()
    on_output: tuple[Callback, ...] = ()
    on_budget: Callback | None = None
    budget: Budget = NO_BUDGET
    allowances: tuple[Allowance, ...] | None = None  # with `None`, a stored run keeps those that it had
    deps: Any = None
    inbox_cap: int = 64
    max_concurrent_turns: int = 64
    shutdown_ms: float = 5000
    keep_closed: int = 1000
    max_tool_output_chars: int = 200_000
    store: "Backend | None" = None
    run_id: str | None = None


NO_OPTIONS: Mapping[str, Any] = {}
_WHOLE_RUNTIME = ("store", "run_id", "max_concurrent_turns", "shutdown_ms", "keep_closed", "on_input", "on_output")


def check_count(name: str, value: Any, least: int = 0) -> Any:
    is_number = isinstance(value, int) or (isinstance(value, float) and name.endswith("_ms"))
    if isinstance(value, bool) or not (is_number and value >= least):
        raise ConfigError(f"{name} must be a whole number from {least} up, not {value!r}")
    return value


def check_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set, each in its checked form. Raises `ConfigError`."""
    checked = {}
    for name, value in given.items():
        if name not in _CHECKS:
            refuse_unknown("option", given, Options.__struct_fields__)
        if value is not None:
            checked[name] = _CHECKS[name](name, value)
    if "llm" in checked and "in_process" in checked:
        raise ConfigError("llm and in_process exclude each other: give one")
    if checked.get("allowances"):
        check_store_keeps_allowances(checked.get("store"))
    return checked


def _check_store(name: str, store: Any) -> Any:
    from ..stores._custom import as_backend  # a run with no store does not load it

    return as_backend(store)


def _check_run_id(name: str, run_id: object) -> str:
    if not isinstance(run_id, str) or not run_id:
        raise ConfigError(f"run_id must be a string that is not empty, not {run_id!r}")
    return run_id


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("in_process", "on_metric", "wait_for", "on_budget"), check_callback),
    **dict.fromkeys(("inbox_cap", "shutdown_ms", "keep_closed"), check_count),
    **dict.fromkeys(("max_concurrent_turns", "max_tool_output_chars"), functools.partial(check_count, least=1)),
    **dict.fromkeys(("guardrails", "on_input", "on_output"), check_functions),
    "llm": lambda _, llm: as_llm(llm),
    "transport": lambda _, transport: check_transport(transport),
    "hooks": lambda _, hooks: check_hooks(hooks),
    "budget": lambda _, budget: check_budget(budget),
    "allowances": lambda _, allowances: check_allowances(allowances),
    "deps": lambda _, deps: deps,
    "store": _check_store,
    "run_id": _check_run_id,
}


def for_subtree(inherited: Options, given: Mapping[str, Any]) -> Options:
    """The options of an agent that joins its caller's tree. Its budget, guardrails and deps are bound apart."""
    for name in _WHOLE_RUNTIME:
        if name in given:
            raise ConfigError(f"the option {name} is for a whole runtime, and this agent joins its caller's")
    cleared = {"llm": None, "in_process": None} if "llm" in given or "in_process" in given else {}
    return msgspec.structs.replace(inherited, **(cleared | dict(given)))
