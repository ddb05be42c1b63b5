"""What a handle inherits: options, guardrails and callbacks."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, structs

from .._journal._state import AgentState
from ._definition import NO_HOOKS, AgentDef, Callback, Setup
from ._options import NO_OPTIONS, Options, for_subtree


class Settings(Struct):
    options: Options
    guardrails: tuple[Callback, ...]
    wait_for: Callback | None = None  # the nearest agent's own
    setup: Setup | None = None  # `None` for the root, a map, and a restored agent whose definition is not known yet
    latest_child: "Settings | None" = None  # cached, so that identical children of a fan-out share one object
    children_compact: bool = False  # by default; their own children do not inherit this
    first: "Settings | None" = None  # after a handoff, those of the handle's first agent

    def as_acting(self, agent: AgentState) -> "Settings":
        """The same handle's settings, with the definition that its turn needs now."""
        first = self.first or self
        if agent.speaker is None or first.setup is None:
            return first
        definition, options = first.setup.definition.as_agent(agent.acting_name, agent.speaker), first.options
        guardrails = first.guardrails + definition.guardrails[len(first.setup.definition.guardrails) :]
        settings = Settings(options, guardrails, definition.wait_for or first.wait_for, first=first)
        on_metric = definition.on_metric or options.on_metric
        settings.setup = structs.replace(
            first.setup,
            definition=definition,
            hooks=definition.hooks or options.hooks or NO_HOOKS,
            guardrails=guardrails,
            wait_for=settings.wait_for or options.wait_for,
            on_metric=on_metric,
            span=getattr(on_metric, "span", None),
            model=None,
        )
        return settings

    def for_child(
        self, definition: AgentDef | None, given: Mapping[str, Any] = NO_OPTIONS, can_park: bool = True
    ) -> "Settings":
        """What is inherited, then the options `given` for the child, then its definition. Raises `ConfigError`."""
        last = self.latest_child
        if (
            last
            and last.setup
            and last.setup.definition is definition
            and last.setup.can_park == can_park
            and not given
        ):
            return last
        options = for_subtree(self.options, given) if given else self.options
        guardrails = self.guardrails + given.get("guardrails", ())
        if definition is None:
            return Settings(options, guardrails, self.wait_for)
        child = Settings(options, guardrails + definition.guardrails, definition.wait_for or self.wait_for)
        child.setup = Setup(
            definition,
            definition.hooks or options.hooks or NO_HOOKS,
            child.guardrails,
            child.wait_for or options.wait_for,
            definition.on_metric or options.on_metric,
            can_park,
            options.max_tool_output_chars,
            options.shutdown_ms,
            compacts=self.children_compact,
        )
        if child.setup.on_metric:
            child.setup.span = getattr(child.setup.on_metric, "span", None)
        if not given:
            self.latest_child = child
        return child
