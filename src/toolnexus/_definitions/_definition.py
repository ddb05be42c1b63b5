"""What an agent is, checked and ready to run."""

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, Protocol

import attrs
import msgspec

from .._journal._state import Outcome, Turn
from .._journal._state_parts import Content, Speaker
from .._values._budget import NO_BUDGET, Budget
from .._values._errors import ConfigError, refuse_unknown
from .._values._media import to_content
from .._values._model import Model, ToolSpec
from ..models import LLM
from ..tools import Tool

Callback = Callable[..., Any]

FINAL_RESULT = "final_result"
HANDOFF = "handoff"
_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Output(Protocol):
    """An agent's output type. `tools/_output.py` has the real one, which only such an agent loads."""

    schema: dict[str, Any]

    def accept(self, args: dict[str, Any], written: str) -> str:
        """The answer's JSON, from the arguments of `final_result` and their text. Raises `InvalidArguments`."""

    def value(self, text: str) -> Any: ...


class Body(Protocol):
    """What an agent runs in place of the model loop. It plans its own steps, and calls no model itself."""

    async def run(self, cell: Any, context: Any) -> Outcome:
        """Take the turn as far as it can go."""

    def to_content(self, given: object) -> Content:
        """Check an input, and give it as a prompt. Raises `ConfigError`."""

    def output(self, text: str, is_text: bool) -> Any:
        """The typed value of an outcome that is `done`."""

    def ingredients(self) -> Iterable[object]:
        """What its recipe is made from."""


@attrs.frozen
class Verdict:
    """What the `verify` function of a `Completion` returns.

    If the answer is rejected, the model is told the `reason`.
    """

    ok: bool = attrs.field(validator=attrs.validators.instance_of(bool))
    reason: str = ""


@attrs.frozen(kw_only=True)
class Attempt:
    """What the `verify` function of a `Completion` receives: the answer, and every tool call of the turn so far."""

    text: str
    tool_calls: list[dict[str, Any]]
    output: Any = None


@attrs.frozen
class Completion:
    """A check that an agent's answer must pass.

    `verify` takes an `Attempt` and returns a `Verdict`; it may be async.
    """

    verify: Callable[[Attempt], Any]
    max_attempts: int = 3

    def __attrs_post_init__(self) -> None:
        check_callback("Completion.verify", self.verify)
        if not isinstance(self.max_attempts, int) or self.max_attempts < 1:
            raise ConfigError(f"Completion.max_attempts must be 1 or more, not {self.max_attempts!r}")


class Hooks(msgspec.Struct, frozen=True):
    before_llm: Callback | None = None
    after_llm: Callback | None = None
    before_tool: Callback | None = None
    after_tool: Callback | None = None


NO_HOOKS = Hooks()


def check_callback(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise ConfigError(f"{name} must be a function, not {type(value).__name__}")
    return value


def check_hooks(hooks: object) -> Hooks | None:
    """Read hooks from a mapping, or from an object's attributes."""
    if hooks is None or isinstance(hooks, Hooks):
        return hooks
    names = Hooks.__struct_fields__
    if isinstance(hooks, Mapping):
        refuse_unknown("hook", hooks, names)
        found = dict(hooks)
    else:
        found = {name: getattr(hooks, name) for name in names if hasattr(hooks, name)}
        if not found:
            raise ConfigError(f"hooks must be a mapping or an object with some of {', '.join(names)}")
    return Hooks(**{name: check_callback(name, hook) for name, hook in found.items()})


def check_functions(name: str, functions: object) -> tuple[Callback, ...]:
    if functions is None:
        return ()
    if not isinstance(functions, Iterable) or not all(map(callable, checked := tuple(functions))):
        raise ConfigError(f"{name} must be a list of functions")
    return checked


@attrs.define(eq=False, repr=False)
class AgentDef:
    """An entry of a registry: an agent with its system prompt loaded and its team resolved. See `Agent.registry`."""

    name: str
    does: str
    soul: str | None
    model: str | LLM | None
    budget: Budget
    team: dict[str, "AgentDef"]
    tools: dict[str, Tool]
    hooks: Hooks | None = None
    guardrails: tuple[Callback, ...] = ()
    completion: Completion | None = None
    output: Output | None = None
    wait_for: Callback | None = None
    on_spawn: Callback | None = None
    on_close: Callback | None = None
    on_metric: Callback | None = None
    source: object = None  # the Agent
    background: bool = False
    max_invalid_outputs: int | None = None
    soul_for: Callback | None = None  # it makes the soul from the deps, for each turn
    on_input: tuple[Callback, ...] = ()
    on_output: tuple[Callback, ...] = ()
    body: Body | None = None
    is_proxy: bool = False  # see `AgentState`
    handoffs: Mapping[str, "AgentDef"] = _NOTHING
    call_tools: Mapping[str, Tool] = _NOTHING  # those of its `tools` that came with a call, and outlast a handoff
    first: "AgentDef | None" = None  # of the handle that runs this definition after a handoff
    _speakers: dict[tuple[str, tuple[str, ...]], "AgentDef"] | None = attrs.field(default=None, init=False)
    _offer: tuple[list[ToolSpec], int] | None = attrs.field(default=None, init=False)

    def __repr__(self) -> str:
        return f"<AgentDef {self.name}>"

    def to_content(self, prompt: object) -> Content:
        return self.body.to_content(prompt) if self.body else to_content(prompt)

    def offer(self) -> tuple[list[ToolSpec], int]:
        """The tools as a model sees them, and their size in characters."""
        if self._offer is None:
            specs = [tool._spec() for tool in self.tools.values()]
            if self.output:
                about = "Give your final answer. This ends your work."
                function = {"name": FINAL_RESULT, "description": about, "parameters": self.output.schema}
                specs.append({"type": "function", "function": function})
            encoded = msgspec.json.encode(specs)
            self._offer = msgspec.json.decode(encoded), len(encoded)  # a copy, so no model can edit a tool's schema
        return self._offer

    def family(self) -> dict[str, "AgentDef"]:
        """Itself, and every agent that its handoffs lead to."""
        found, members = {self.name: self}, [self]
        for member in members:  # it grows
            new = {name: each for name, each in member.handoffs.items() if name not in found}
            found |= new
            members += new.values()
        return found

    def as_agent(self, name: str, speaker: Speaker | None = None) -> "AgentDef":
        """What its handle runs as the agent `name`. With no name, that is the first agent."""
        first, earlier = self.first or self, speaker.earlier if speaker else ()
        name = name or first.name
        if name == first.name and not earlier:
            return first
        known = first._speakers = first._speakers or {}
        if (name, earlier) not in known:
            known[name, earlier] = first._after_handoff(name, earlier)
        return known[name, earlier]

    def _after_handoff(self, name: str, earlier: tuple[str, ...]) -> "AgentDef":
        """An agent that a deploy has removed has no tools, so that no other agent's tool runs in place of one."""
        from ..tools._handoff import HandoffTool

        family, empty = self.family(), AgentDef(name, "", None, self.model, NO_BUDGET, {}, {})
        own = family.get(name, empty)
        inherited, tools = empty if own is self else self, {**own.tools, **self.call_tools}
        if name in family and (targets := {*own.handoffs, *(family.keys() & earlier)} - {name}):
            tools[HANDOFF] = HandoffTool({each: family[each].does for each in targets})
        return attrs.evolve(
            own,
            tools=tools,
            guardrails=inherited.guardrails + own.guardrails,
            on_input=inherited.on_input + own.on_input,
            on_output=inherited.on_output + own.on_output,
            wait_for=own.wait_for or self.wait_for,
            on_metric=own.on_metric or self.on_metric,
            on_spawn=self.on_spawn,
            on_close=self.on_close,
            first=self,
        )

    def is_answered(self, turn: Turn) -> bool:
        """Whether the turn has an answer that nothing can send back."""
        if turn.active_side_steps or turn.unread:
            return False
        return turn.answer.final and self.completion is None and (self.output is None or turn.answer.delivered)


class Setup(msgspec.Struct):
    """An agent's definition, with what it inherits from its ancestors and its runtime."""

    definition: AgentDef
    hooks: Hooks
    guardrails: tuple[Callback, ...]
    wait_for: Callback | None
    on_metric: Callback | None
    can_park: bool
    max_tool_output_chars: int
    shutdown_ms: float
    span: Callback | None = None  # `on_metric.span`, if it has one
    compacts: bool = False  # without a hook for that, as a conversation's agent does
    model: Model | None = None  # from the first turn on
