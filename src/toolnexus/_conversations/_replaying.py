"""`testing.replay`: a saved history, run again with today's agent and with no real tool."""

import os
import re
from collections.abc import Mapping
from typing import Any, Unpack

import msgspec
import trio

from .._definitions._definition import AgentDef
from .._definitions._history import History, check_history
from .._definitions._options import RunOptions
from .._definitions._result import OutputT, TaskResult
from .._journal._records import STILL_WAITS
from .._journal._state import digest_of
from .._journal._state_parts import Content
from .._runtime._tree import Cell
from .._runtime._verbs import AgentLike
from .._turn._arguments import decode
from .._turn._loop import FEEDBACK
from .._util._callbacks import on_trio
from .._util._either_loop import callable_from_asyncio
from .._values._errors import ConfigError, InvalidArguments, ProviderError, ToolnexusError
from .._values._media import kind_of, text_of
from .._values._model import Message
from .._values._results import Answer, ToolResult, pending
from .._values._tool_context import ToolContext
from ..tools import Tool
from ..tools._handoff import HandoffTool
from ._conversations import Conversations, open_conversations

_ONLY_MAIL = re.compile(r"<inbox>\n<item .*</item>\n</inbox>", re.DOTALL)
_STEERED = re.compile(r'<item from="user" channel="inbox">(.*?)</item>', re.DOTALL)
_UNANSWERED = "unanswered"  # the kind of request that stands for one that the recorded turn left open


class _Exchange(msgspec.Struct):
    """One recorded turn. `prompt` is `None` for what came before the first."""

    prompt: Content | None
    replies: list[Message] = []
    appended: list[str] = []  # what a person said afterwards, as the assistant


class _Outcome(msgspec.Struct):
    """What came of one recorded call, and what the user said before the model read that."""

    exchange: _Exchange
    result: Message | None = None
    steered: list[str] = []
    is_used: bool = False


@callable_from_asyncio
async def replay(
    agent: AgentLike[OutputT], history: History | Mapping[str, Any], **options: Unpack[RunOptions]
) -> list[TaskResult[OutputT]]:
    """Send the user's messages of a saved history to the agent, and return a result for each.

    `history` is from `chats.history`, or is what `toolnexus show --json` prints. No real tool runs: a call gets the
    result that was recorded for the same tool and arguments, and a call with no record raises `ToolnexusError`. With
    neither `llm` nor `in_process`, the recorded replies answer.
    """
    if not hasattr(agent, "registry"):
        raise ConfigError(f"replay takes an Agent, not {type(agent).__name__}")
    messages = history.get("history") if isinstance(history, Mapping) else history
    if not isinstance(messages, list | tuple):
        raise ConfigError("history must be a list of messages, or what `toolnexus show --json` prints, parsed")
    player = _Player(agent, check_history([*messages, {"role": "system"}]), options)  # it may end in open calls
    with player.scope:
        chats: Conversations[OutputT]
        async with open_conversations(player, **player.options) as chats:
            return await player.play(chats)
    raise ToolnexusError(f"the history has no result for the call {player.unrecorded}")


class _Player:
    """It stands in for the agent, whose tools, and perhaps whose model, it replaces with the recording."""

    def __init__(self, agent: AgentLike[Any], messages: list[Message], options: Mapping[str, Any]) -> None:
        self.name, self.output, self._agent = agent.name, agent.output, agent
        self._exchanges, self._outcomes = _read(messages)
        self._has_model = options.get("llm") is not None or options.get("in_process") is not None
        self.options = dict(options) if self._has_model else {**options, "in_process": self}
        self.scope, self.unrecorded = trio.CancelScope(), ""
        self._key = f"replay-{os.urandom(6).hex()}"
        on_trio(self)

    def registry(self) -> dict[str, AgentDef]:
        registry = self._agent.registry()  # a new one, which is ours to change
        if flow := next((each for each in registry[self.name].family().values() if each.body), None):
            raise ConfigError(f"{flow.name!r} is a workflow, whose steps are not in a history: replay takes an agent")
        for definition in registry.values():
            definition.tools = {name: self._stand_in(tool) for name, tool in definition.tools.items()}
            definition.wait_for, definition.model = None, definition.model if self._has_model else None
        return registry

    async def play(self, chats: Conversations[Any]) -> list[TaskResult[Any]]:
        self._chats, results = chats, list[TaskResult[Any]]()
        for exchange in self._exchanges:
            self._exchange = exchange
            if (prompt := exchange.prompt) is not None:
                result = await self._send(prompt)
                if not _is_mail(prompt) or _STEERED.search(text_of(prompt)):
                    results.append(result)
                elif results and 'channel="task"' in text_of(prompt):  # the turn had waited for its background tasks
                    results[-1] = result
            for text in exchange.appended:
                await chats.append(self._key, text, role="assistant")
        return results

    async def _send(self, prompt: Content) -> TaskResult[Any]:
        """A guardrail's request gets a yes, since the recorded result already says what the real answer led to."""
        result = await self._chats._run_message(self._key, None, prompt, None, {}, None)
        while asked := [request for request in result.requests if request.kind != _UNANSWERED]:
            result = await self._chats.resume(self._key, *(Answer(request.id, True) for request in asked))
        return result

    @property
    def _cell(self) -> Cell:
        cell = self._chats._directory.running(self._key)
        assert cell is not None
        return cell

    async def __call__(self, request: dict[str, Any]) -> dict[str, Any]:
        """The recorded model."""
        turn, replies = self._cell.agent.turn, self._exchange.replies
        if turn is None or turn.replies >= len(replies):
            raise ProviderError("the history has no further reply to this message", status=500)
        reply = replies[turn.replies]
        calls = [{"id": call["id"], **call["function"]} for call in reply.get("tool_calls") or ()]
        return {"content": text_of(reply.get("content") or ""), "tool_calls": calls}

    def _stand_in(self, tool: Tool) -> Tool:
        if isinstance(tool, HandoffTool):  # it touches nothing outside the conversation
            return tool

        async def execute(args: dict[str, Any], ctx: ToolContext) -> ToolResult:
            return await self._result_of(ctx)

        return Tool(tool.name, tool.description, tool.input_schema, "replay", on_trio(execute))

    async def _result_of(self, ctx: ToolContext) -> ToolResult:
        cell = self._cell
        assert cell.agent.turn is not None
        call = next(call for call in cell.agent.turn.calls if cell.call_id(call) == ctx.call_id)
        recorded = self._outcomes.get(_identity(call.name, call.arguments))
        if not recorded:
            self.unrecorded = self.unrecorded or f"{call.name}({call.arguments:.500})"
            self.scope.cancel()
            await trio.sleep_forever()
        outcome = min(recorded, key=lambda each: (each.exchange is not self._exchange, each.is_used))
        steered, outcome.steered, outcome.is_used = outcome.steered, [], True
        for text in steered:
            await self._chats.steer(self._key, text)
        if outcome.result is None or outcome.result["content"] == STILL_WAITS.output:
            return pending(kind=_UNANSWERED, prompt=f"Run {call.name}?")
        content = outcome.result["content"] or ""
        media = None if isinstance(content, str) else [part for part in content if kind_of(part)]
        text = content if isinstance(content, str) else text_of([part for part in content if not kind_of(part)])
        return ToolResult(text, bool(outcome.result.get("is_error")), media=media)


def _read(messages: list[Message]) -> tuple[list[_Exchange], dict[str, list[_Outcome]]]:
    """The turns, and the outcomes of their calls by what was called."""
    exchanges, outcomes = [_Exchange(None)], dict[str, list[_Outcome]]()
    open_calls: dict[str, _Outcome] = {}
    unread: _Outcome | None = None  # the latest result, until the model has replied to it
    awaits_reply = False
    for message in messages:
        exchange, content = exchanges[-1], message.get("content") or ""
        match message["role"]:
            case "assistant" if awaits_reply or message.get("tool_calls"):
                exchange.replies.append(message)
                awaits_reply, unread = False, None
                for call in message.get("tool_calls") or ():
                    open_calls[call["id"]] = outcome = _Outcome(exchange)
                    called = _identity(call["function"]["name"], call["function"]["arguments"])
                    outcomes.setdefault(called, []).append(outcome)
            case "assistant" if text_of(content).strip():
                exchange.appended.append(text_of(content))
            case "tool" if (answered := open_calls.pop(message.get("tool_call_id", ""), None)) is not None:
                answered.result, awaits_reply = message, content != STILL_WAITS.output
                unread = answered if awaits_reply else None
            case "user":
                awaits_reply = True
                if unread and _is_mail(content):
                    unread.steered += _STEERED.findall(text_of(content))
                elif not (exchange.replies and text_of(content).startswith(FEEDBACK)):
                    exchanges.append(_Exchange(content))
                    unread = None
    return exchanges, outcomes


def _is_mail(content: Content) -> bool:
    return bool(_ONLY_MAIL.fullmatch(content if isinstance(content, str) else text_of(content[:1])))


def _identity(name: str, arguments: str) -> str:
    try:
        return digest_of([name, decode(arguments)])
    except InvalidArguments:
        return digest_of([name, arguments])
