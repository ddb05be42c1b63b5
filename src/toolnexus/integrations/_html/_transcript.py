"""An agent's transcript as HTML."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from .._agent_tree import code_of
from .._failures import failed_call_words, refusal_words
from ._board import Board, PageNode
from ._entries import Entry, name_and_address
from ._markup import Content, Html, link, markdown, python, tag, verbatim
from ._meters import Caps, limit_words
from ._words import gist, value_text

LATEST_ENTRIES = 150
CALLS_IN_A_ROW = 8

_IMAGE = re.compile(r"data:image/(?:png|jpeg|gif|webp);base64,")
_FOLDED = {"system": "System prompt", "reasoning": "Thinking", "document": "Attached ", "mail": "Message from "}


def transcript(node: PageNode, *, whole: bool, with_errors: bool, with_soul: bool = True) -> Iterator[tuple[str, Html]]:
    """Fragments, each with a key that stays the same. Unless `whole`, old entries and long rows of calls fold away.

    The texts of errors are shown only `with_errors`, as they are for the operator.
    """
    shown: list[tuple[int, Entry | Counter[str]]] = []
    entries = (entry for entry in node.entries + node.held if with_soul or entry.kind != "system")
    for is_call, run in itertools.groupby(enumerate(entries), lambda pair: pair[1].kind == "call"):
        row = list(run)
        if is_call and not whole and len(row) > CALLS_IN_A_ROW + 1:
            shown += row[:CALLS_IN_A_ROW]
            shown.append((row[CALLS_IN_A_ROW][0], Counter(entry.status for _, entry in row[CALLS_IN_A_ROW:])))
        else:
            shown += row
    if not whole and len(shown) > LATEST_ENTRIES:
        shown = shown[-LATEST_ENTRIES:]
        yield "earlier", tag("button.unfold", "Show earlier messages", data_action="unfold")
    for place, each in shown:
        if isinstance(each, Counter):
            states = ", ".join(f"{number:,} {status}" for status, number in each.items())
            yield f"more-{place}", tag("button.unfold", f"{each.total():,} more calls: {states}", data_action="unfold")
        else:
            if with_errors not in each.html:
                each.html[with_errors] = _entry(each, with_errors)
            yield str(place), each.html[with_errors]


def arguments(args: Any) -> Html:
    """Render a call's arguments in full, one to a row."""
    if not isinstance(args, dict):
        return tag("div.text", verbatim(value_text(args))) if args is not None else Html()
    rows = ((tag("dt", verbatim(str(name))), tag("dd", verbatim(_argument(value)))) for name, value in args.items())
    return tag("dl.arguments", rows) if args else Html()


def _argument(value: Any) -> str:
    short = value_text(value, indent=None)
    return (short if len(short) <= 60 else value_text(value)) or '""'


def _entry(entry: Entry, with_errors: bool) -> Html:
    media = tag("div.media", map(_medium, entry.media)) if entry.media else None
    author = tag("small.author", entry.author) if entry.author else None
    match entry.kind:
        case "assistant":
            return tag("div.reply", author, markdown(entry.text), dir="auto")
        case "script":
            return python(entry.text)
        case "user":
            bubble = tag("div.bubble", entry.text, dir="auto") if entry.text else None
            return tag("div.said", author, media, bubble, _redo_buttons(entry) if entry.is_message else None)
        case "call" if entry.name == "final_result" and entry.status == "done":  # the answer, in its output type
            return tag("div.reply", arguments(entry.args))
        case "call" if entry.name == "handoff" and entry.text.startswith("The conversation is handed over"):
            args = entry.args if isinstance(entry.args, dict) else {}
            reason = f": {args['reason']}" if args.get("reason") else None
            return tag("p.handoff", "Handed over to ", tag("b", str(args.get("agent", "another agent"))), reason)
        case "call":
            return _step(entry, media, with_errors)
        case _:
            title = tag("summary", tag("em", _FOLDED[entry.kind], entry.name), tag("span", gist(entry.text)))
            return tag("details.step", title, tag("div", tag("div.plain", entry.text, dir="auto"), media))


def _redo_buttons(message: Entry) -> Html:
    edit = tag("button", data_action="edit-message", aria_label="Edit this message")
    again = tag("button", data_action="regenerate", aria_label="Regenerate the answer")
    return tag("div.redo", edit, again, data_mark=message.mark)


def _step(call: Entry, media: Html | None, with_errors: bool) -> Html:
    news = ["edited"] * call.is_edited + [call.status] * (call.status not in ("running", "done"))
    state = tag("span.state", ", ".join(news)) if news else None
    title = tag("summary", tag("span.dot", title=call.status), tag("b", call.name), state, tag("span", gist(call.args)))
    if not with_errors and (words := failed_call_words(call.status)):
        outcome: Content = tag("div.text.output", words)
    else:
        outcome = tag("div.text.output", call.text) if call.pieces else None, media
    asked = python(code) if (code := code_of(call.name, call.args)) else arguments(call.args)
    return tag("details.step", title, tag("div", asked, outcome), data_status=call.status)


def _medium(part: Mapping[str, Any]) -> Html:
    """An image is shown only if its bytes are in the transcript. An address is never fetched."""
    name, address = name_and_address(part)
    if _IMAGE.match(address):
        return tag("img", src=address, alt="An attached image")
    return tag("span.file", link(address, name))


def ending(board: Board, node: PageNode, caps: Caps, *, with_errors: bool, can_retry: bool = False) -> Html | None:
    """A notice of how the agent's turn has ended, unless that was well."""
    details = ""
    match node.status:
        case "error":
            words = "The turn failed.", failure_words(node)
            details = node.error
        case "incomplete" if node.limit == "blocked":
            words = "Blocked.", refusal_words(node.refusal)
        case "incomplete":
            words = "Incomplete.", limit_words(board, node, caps)
        case "interrupted":
            words = "Stopped.", ""
        case "expired":
            words = "Expired.", "A request was not answered in time, so its call did not run."
        case "cut off":
            words = "Cut off.", "Its process ended in the middle of this turn. The steps so far are kept."
        case "running" if node.retrying:
            words, details = ("The model call failed.", "It is being tried again."), node.retrying
        case _:
            return None
    more = tag("small.details", details) if details and with_errors else None
    retry = tag("button", "Retry", data_action="retry") if can_retry and node.status == "error" else None
    return tag("p.notice", tag("b", words[0]), " ", words[1], more, retry, data_status=node.status)


def failure_words(node: PageNode) -> str:
    return "The model could not answer." if node.is_model_error else "Something went wrong on the server."
