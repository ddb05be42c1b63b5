"""`POST /ag-ui`: picks what is new out of a run's input, and streams the turn that it starts.

A client sends its whole history each time, and may have made it up. The server has its own. So it takes only the last
message if that is the user's, and the answers to requests that are open.
"""

from typing import Any

import attrs
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from .... import Answer, ConfigError, Request, ToolResult, UnknownRequest
from ....agents import ConversationBusy, StateEvent, TaskResult
from .._access import Access
from .._http import Emit, event_stream, explain, json_response, read_json
from .._input import CLIENT_TOOL, answer_to, fingerprint, prompt_of
from .._turn import Turn
from ._events import Translator, run_error
from ._types import ClientTool, Message, ResumeEntry, RunInput

MAX_CONTEXT_CHARS = 1_000_000


async def endpoint(request: HttpRequest) -> Response:
    try:
        run = await read_json(request, RunInput)
    except ConfigError as error:
        return json_response(run_error(*explain(error)), 400)

    async def produce(emit: Emit) -> None:
        translator = Translator(run)
        await emit(translator.started())
        try:
            ending = await _Run(Access.of(request), run, translator, emit).carry_out()
        except Exception as error:
            ending = [run_error(*explain(error))]
        await emit(*ending)

    return event_stream(produce)


ROUTES = [Route("/ag-ui", endpoint, methods=["POST"])]


class _Run:
    def __init__(self, access: Access, run: RunInput, translator: Translator, emit: Emit) -> None:
        self._access, self._run, self._translator, self._emit = access, run, translator, emit

    async def carry_out(self) -> list[dict[str, object]]:
        """Stream the run's turns, and return its last events."""
        access, run, thread = self._access, self._run, self._run.thread_id
        if (run.protocol_version or "1").partition(".")[0] != "1":
            raise ConfigError(f"protocolVersion {run.protocol_version!r:.40} is not supported: this server speaks 1.0")
        key, tools = access.key(thread), run.client_tools()
        waiting = await access.requests(thread)
        answers = self._resumed(waiting) | self._tool_results(waiting)
        message = run.message(-1) if run.ends_with("user") else None
        # Without an id, nothing tells a repeat from the same words said again.
        message_id = fingerprint(message.id) if message and message.id else None
        # To cancel an interrupt that is gone does no harm, and frees the client.
        gone = [e for e in run.resume or () if e.status == "resolved" and e.interrupt_id not in answers]
        has_old_answers = gone or (not message and (run.resume or run.ends_with("tool")))
        continues = not answers and has_old_answers and await access.has_cut_turn(thread)
        if continues:
            answers = await self._repeated_answers()
        elif gone:
            raise _not_open(gone[0])
        elif not (message or answers):
            raise ConfigError("the run has nothing new: end `messages` with the user's, or answer an open interrupt")
        prompt, context = message and prompt_of(message.parts()), self._context()

        if continues and await self._is_under_way(key, message_id):
            pass  # the unfinished turn is the message's own, and sending the message again continues it
        elif answers or continues:
            lost = {each.tool for each in waiting if each.kind == CLIENT_TOOL} - {tool.name for tool in tools}
            offered = [*tools, *(ClientTool(name).tool() for name in lost)]
            turn = access.resume(thread, *answers.values(), tools=offered, context=context)
            result = await self._follow(turn)
            if not (result and result.status in ("done", "pending") and await self._is_new(message_id)):
                return self._translator.finished(turn)
        elif (unanswered := [each.id for each in waiting if each.kind != CLIENT_TOOL]) and (
            message_id is None or await self._is_new(message_id)
        ):
            raise ConversationBusy(f"the thread has open interrupts: answer {', '.join(unanswered)} in `resume` first")
        # A front end that moves on without running its tool has declined the call.
        policy = "decline" if waiting and not answers else "defer"
        turn = await self._send(prompt, message_id, tools=tools, context=context, if_pending=policy)
        has_ended_early = turn.failure or turn.is_cut or access.service.draining.is_set()
        deferred = await access.requests(thread) if (answers or continues) and not has_ended_early else []
        return self._translator.finished(turn, deferred)

    async def _send(self, prompt: Any, message_id: str | None, **options: Any) -> Turn:
        """Stream a message's turn. One that comes again, edited or in a new run, replaces what followed it.

        But a turn that was cut or has failed is carried on if it can be, so that its tools do not run again. A new id
        replaces nothing, whatever the client has left out before it: a second tab's stale history looks the same.
        """
        access, thread = self._access, self._run.thread_id

        async def stream(**more: Any) -> Turn:
            await self._follow(turn := access.send(thread, prompt, message_id=message_id, **options, **more))
            return turn

        if message_id is None:
            return await stream()
        attempt, status = fingerprint([self._run.run_id, message_id]), await self._status_of(message_id)
        is_again = status is not None and not await access.has_message(thread, attempt)
        if is_again and status in ("done", "incomplete"):
            return await stream(attempt_id=attempt, replaces=message_id)
        turn = await stream(attempt_id=attempt)
        had_other_content = turn.failure and turn.failure[0] == 400 and not turn.events
        has_run = any(isinstance(event, StateEvent) for event in turn.events)
        is_stuck = is_again and status != "pending" and turn.result and not (has_run or turn.is_cut)
        if is_stuck or (had_other_content and await access.has_message(thread, message_id)):
            return await stream(replaces=message_id)
        return turn

    async def _status_of(self, message_id: str) -> str | None:
        """`None` if the message is new, or its turn is under way."""
        try:
            result = await self._access.chats.result(self._access.key(self._run.thread_id), message_id)
        except ConversationBusy:
            return None
        return result.status if result else None

    async def _follow(self, turn: Turn) -> TaskResult[object] | None:
        try:
            seen = 0
            while events := await turn.events_after(seen):
                seen += len(events)
                await self._emit(*(out for event in events for out in self._translator.translate(event)))
        finally:
            turn.cancel()  # hanging up is how this protocol cancels
        return turn.result

    async def _is_new(self, message_id: str | None) -> bool:
        return message_id is not None and not await self._access.has_message(self._run.thread_id, message_id)

    async def _is_under_way(self, key: str, message_id: str | None) -> bool:
        try:
            if message_id is not None:
                await self._access.chats.result(key, message_id)
        except ConversationBusy:
            return True
        return False

    def _context(self) -> str:
        """What the front end says of its page. It is trusted as much as the user, and shown with the user's message."""
        text = "\n\n".join(f"[context: {each.description}]\n{each.value}" for each in self._run.context or ())
        if len(text) > MAX_CONTEXT_CHARS:
            raise ConfigError(f"`context` has {len(text):,} characters, over the limit of {MAX_CONTEXT_CHARS:,}")
        return text

    def _resumed(self, waiting: list[Request]) -> dict[str, Answer]:
        requests, answers = {each.id: each for each in waiting}, {}
        for entry in self._run.resume or ():
            request = requests.get(entry.interrupt_id)
            if entry.interrupt_id in answers:
                raise ConfigError(f"`resume` answers the interrupt {entry.interrupt_id} twice")
            if request and entry.status == "resolved":
                answers[request.id] = attrs.evolve(answer_to(request, entry.payload), message_id=fingerprint(entry))
            elif request:
                reason = "the user cancelled it"
                answers[request.id] = Answer(request.id, False, reason=reason, message_id=fingerprint(entry))
        return answers

    async def _repeated_answers(self) -> dict[str, Answer]:
        """The stored answers that started a turn which was then cut. Only the very same answers carry it on."""
        stored, answers = {each.id: each for each in await self._access.stored_answers(self._run.thread_id)}, {}
        for entry in self._run.resume or ():
            if (answer := stored.get(entry.interrupt_id)) and answer.message_id == fingerprint(entry):
                answers[answer.id] = answer
            elif answer or entry.status == "resolved":
                raise _not_open(entry)
        return answers

    def _tool_results(self, waiting: list[Request]) -> dict[str, Answer]:
        """Only for the front end's own tools: a result that it sends for any other call is ignored."""
        calls, answers = {each.call_id: each for each in waiting if each.kind == CLIENT_TOOL}, {}
        for index, raw in enumerate(self._run.messages if calls else ()):
            if raw.get("role") == "tool" and (request := calls.get(str(raw.get("toolCallId")))):
                answers[request.id] = Answer(request.id, True, _as_reply(self._run.message(index)))
                self._translator.known_results.add(request.call_id)
        return answers


def _not_open(entry: ResumeEntry) -> UnknownRequest:
    return UnknownRequest(f"the interrupt {entry.interrupt_id!r:.80} is unknown, expired or already answered")


def _as_reply(message: Message) -> dict[str, object]:
    parts = message.parts()
    output = "\n".join(text for text in (*parts, message.error) if text and isinstance(text, str))
    media = ToolResult("", media=[part for part in parts if not isinstance(part, str)]).media
    return {"output": output, "is_error": bool(message.error), "media": media}
