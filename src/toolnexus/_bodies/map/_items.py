"""What a map gives for a prompt, and which of a job's earlier tries can stand for it."""

import itertools
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic

import attrs
import msgspec

from ..._definitions._definition import AgentDef
from ..._definitions._result import OutputT, TaskResult, TokenUsage, recorded_result
from ..._journal._state import Receipt
from ..._journal._state_parts import Terms
from ..._util._callbacks import await_unprotected, call_unprotected, on_trio
from ..._values._errors import ConfigError
from ..._values._media import Prompt
from ..._values._text import encodable

if TYPE_CHECKING:
    from ..._runtime._job_index import Earlier, Try

Prompts = Iterable[Prompt] | AsyncIterable[Prompt]
Source = Iterator[Prompt] | AsyncIterator[Prompt]
KeyFunction = Callable[[Any], str | int | None]
END = object()

_OWN_CAPS = {
    "maxTokens": "max_tokens",
    "maxCost": "max_cost_usd",
    "maxWallMs": "max_wall_ms",
    "maxToolCalls": "max_tool_calls",
}


@attrs.frozen
class MapItem(Generic[OutputT]):
    """The result of one prompt of a map. `index` is the prompt's position in the input, counting from 0.

    `handle_id` is the handle that gave the result. In a job, `recipe` is the recipe under which it was asked, and
    `stale` says that this is not the agent's present one. A stale answer that the output type no longer fits has only
    its `text`.
    """

    index: int
    prompt: Any  # as it was given
    result: TaskResult[OutputT]
    handle_id: str = attrs.field(default="", kw_only=True)
    recipe: str | None = attrs.field(default=None, kw_only=True)
    stale: bool = attrs.field(default=False, kw_only=True)


def check_prompts(prompts: object, key: object) -> None:
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable | AsyncIterable):
        raise ConfigError(f"prompts must be an iterable of strings, not {type(prompts).__name__}")
    if key is not None and not callable(key):
        raise ConfigError(f"key must be a function that takes a prompt and gives its name, not {type(key).__name__}")


def source_of(prompts: Prompts) -> Source:
    return aiter(prompts) if isinstance(prompts, AsyncIterable) else iter(prompts)


@on_trio
async def next_prompt(source: Source) -> Any:
    """The next prompt, or `END`. The source is the user's code and may block, so Ctrl-C must reach it."""
    try:
        if isinstance(source, AsyncIterator):
            return await await_unprotected(next_prompt, anext(source))
        return call_unprotected(next, source)
    except (StopIteration, StopAsyncIteration):
        return END


def name_of(prompt: Prompt, index: int, key: KeyFunction, earlier: "Earlier") -> str | None:
    if (name := call_unprotected(key, prompt)) is None:
        return None
    if isinstance(name, bool) or not isinstance(name, str | int) or name == "":
        raise ConfigError(f"the key of the prompt at index {index} must be a name or a whole number, not {name!r}")
    earlier.claim(name := encodable(str(name)), index)
    return name


def best_answer(tries: Sequence["Try"], definition: AgentDef, keep_stale: bool) -> "Try | None":
    """The newest answer under the present recipe, or else, with `keep_stale`, the newest under any."""
    answers = [each for each in reversed(tries) if each.receipt and each.receipt.outcome.status == "done"]
    fresh = (each for each in answers if not each.is_stale and _fits(each, definition))
    return next(fresh, None) or next((each for each in answers if each.is_stale and keep_stale), None)


def _fits(answer: "Try", definition: AgentDef) -> bool:
    assert answer.receipt is not None
    try:
        if output := definition.as_agent(answer.receipt.outcome.agent).output:
            output.value(answer.receipt.outcome.text)
    except Exception:  # whatever the type's own validators raise
        return False
    return True


def is_worth_another_try(last: "Try", definition: AgentDef, terms: Terms) -> bool:
    """For a closed try with no answer. One that a limit of its own stopped would only be stopped there again."""
    assert last.receipt is not None
    match limit := last.receipt.outcome.limit:
        case "maxTurns":
            return last.terms is None or last.terms.max_turns != terms.max_turns
        case "maxOutputTokens":
            return last.terms is None or last.terms.max_output_tokens != terms.max_output_tokens
        case "completion" | "contentFilter" | "blocked":
            return False
        case str() if limit in _OWN_CAPS and last.used_own_cap:
            return bool(getattr(last.budget, _OWN_CAPS[limit]) != getattr(definition.budget, _OWN_CAPS[limit]))
    return True


def can_be_continued(last: "Try") -> bool:
    """Whether the next try goes on from this one's transcript.

    One that failed, or that a budget stopped, does. One that gave the wrong kind of answer starts afresh, since a model
    repeats what its transcript shows.
    """
    assert last.receipt is not None
    outcome = last.receipt.outcome
    was_stopped = outcome.limit in (*_OWN_CAPS, "maxTurns", "allowance") if outcome.limit else outcome.status != "done"
    return was_stopped and any(message["role"] == "user" for message in last.messages)


def invalid_tries(tries: Sequence["Try"], before: "Try | None") -> list[Receipt]:
    """The tries that led up to this one and gave no valid answer. Their cost counts in its result."""
    earlier = itertools.takewhile(lambda each: each is not before, tries)
    is_stale = bool(before and before.is_stale)
    receipts = [each.receipt for each in earlier if each.receipt and each.is_stale == is_stale]
    since_an_answer = itertools.takewhile(lambda each: each.outcome.status != "done", reversed(receipts))
    return [each for each in since_an_answer if each.outcome.limit == "output"]


def recorded_item(
    index: int, prompt: Any, closed: "Try", tries: Sequence["Try"], runtime: object, run_id: str, definition: AgentDef
) -> MapItem[Any]:
    assert closed.receipt is not None
    typed_by = None if closed.is_stale and not _fits(closed, definition) else definition
    result = recorded_result(runtime, run_id, typed_by, closed.receipt, closed.messages)
    result = plus_spend(result, invalid_tries(tries, closed))
    recipe = closed.terms.recipe if closed.terms else None
    return MapItem(index, prompt, result, handle_id=closed.id, recipe=recipe, stale=closed.is_stale)


def plus_spend(result: TaskResult[Any], receipts: Iterable[Receipt]) -> TaskResult[Any]:
    for receipt in receipts:
        more = recorded_result(None, result.run_id, None, receipt, ())
        counts = "turns", "total_tokens", "own_tokens", "estimated_tokens"
        result = attrs.evolve(
            result,
            usage=TokenUsage(*map(sum, zip(*map(msgspec.structs.astuple, (result.usage, more.usage)), strict=True))),
            cost_usd=None if result.cost_usd is None or more.cost_usd is None else result.cost_usd + more.cost_usd,
            **{name: getattr(result, name) + getattr(more, name) for name in counts},
        )
    return result
