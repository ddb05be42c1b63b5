"""A front end's description of its page, which the model sees during one turn and which is not stored."""

import copy
import functools
import inspect
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from ...agents import Agent

HOOKS = ("before_llm", "after_llm", "before_tool", "after_tool")

page_context: ContextVar[str] = ContextVar("toolnexus page context", default="")


def with_page_context(agent: Agent[Any], runtime_hooks: Any) -> Agent[Any]:
    """A copy of the agent that is shown `page_context`, as are those to which it can hand the conversation over."""
    speakers = [served := _copy_team(agent, {})]
    for speaker in speakers:
        speakers += [each for each in speaker.handoffs if each not in speakers]
        speaker.hooks = _adding_context(runtime_hooks if speaker.hooks is None else speaker.hooks)
    return served


def _adding_context(given: Any) -> dict[str, Any]:
    hooks = dict(given) if isinstance(given, Mapping) else {name: getattr(given, name, None) for name in HOOKS}
    own = hooks.get("before_llm")

    def add_context(changes: Any) -> Any:
        if not (text := page_context.get()) or not isinstance(changes, Mapping | None):
            return changes
        changes = changes or {}
        return {**changes, "context": "\n\n".join(filter(None, [changes.get("context"), text]))}

    async def add_context_later(changes: Any) -> Any:
        return add_context(await changes)

    def before_llm(event: dict[str, Any]) -> Any:
        changes = own(event) if own else None
        return add_context_later(changes) if inspect.isawaitable(changes) else add_context(changes)

    return hooks | {"before_llm": functools.update_wrapper(before_llm, own) if own else before_llm}


def _copy_team(agent: Agent[Any], copies: dict[int, Agent[Any]]) -> Agent[Any]:
    """The members are copied too, since one may have the top agent in its own team."""
    if id(agent) not in copies:
        copies[id(agent)] = copy.copy(agent)
        copies[id(agent)].team = [_copy_team(member, copies) for member in agent.team]
        copies[id(agent)].handoffs = [_copy_team(target, copies) for target in agent.handoffs]
    return copies[id(agent)]
