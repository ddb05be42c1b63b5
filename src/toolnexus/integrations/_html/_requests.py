"""A request as a card: who asks, for what, and on the console the form that answers it."""

import json
from typing import Any

import msgspec

from ... import ConfigError, Request
from .._agent_tree import is_workflows_question
from ._markup import Content, Html, is_visible, link, tag, verbatim
from ._transcript import arguments
from ._words import moment, value_text

_VERBS = {"approval": " wants to run ", "unknown_outcome": " was cut off in "}


def request_card(request: Request, *, live: bool) -> Html:
    is_approval = request.kind == "approval"
    is_successor = request.agent and request.path[1:] and request.agent != request.path[-1].rpartition(".")[0]
    who = " / ".join(request.path[1:]), f" as {request.agent}" if is_successor else None
    is_own_question = is_workflows_question(request)
    asker = tag("span", who, " asks" if is_own_question else _VERBS.get(request.kind, " asks through "))
    tool = None if is_own_question else tag("b", verbatim(request.tool))
    options = request.data.get("options") if isinstance(request.data, dict) and not is_approval else None
    choices = [value_text(option) for option in options] if isinstance(options, list) else []
    only_repeats = request.kind == "question" and request.args.get("question") == request.prompt
    body = [
        tag("header", tag("span.dot"), tag("p", asker, tool), _expiry(request)),
        tag("p.prompt", verbatim(request.prompt)) if request.prompt not in ("", f"Run {request.tool}?") else None,
        tag("p.prompt", link(request.url, verbatim(request.url))) if request.url else None,
        None if only_repeats and live else arguments(request.args),
        None
        if request.data is None or (live and choices and len(request.data) == 1)
        else arguments({"data": request.data}),
    ]
    if not live or request.kind == "client_tool":  # the front end that offered such a tool answers it
        return tag("div.request", body, tag("small", f"Request {request.id}"), data_status="waiting")
    if request.kind == "unknown_outcome":
        again = tag("button.primary", "Run it again", type="button", data_action="approve")
        controls: Content = tag("footer", again, tag("button", "Do not run it", type="button", data_action="decline"))
    else:
        controls = _approval_controls(request) if is_approval else _question_controls(choices)
    return tag(
        "form.request",
        body,
        controls,
        data_status="waiting",
        data_request=request.id,
        aria_label="Request",
        tabindex=-1,
    )


def _expiry(request: Request) -> Html | None:
    if request.expires_at is None or not 0 <= request.expires_at < 2**35:
        return None
    return tag("small", f"until {moment(request.expires_at)}")


def _approval_controls(request: Request) -> list[Html | None]:
    """The script fills each field from `data-field`, which is JSON in ASCII so that no character changes on the way."""
    fields = (
        tag(
            "label",
            tag("span", verbatim(name), None if _is_plain(value) else tag("small", " JSON")),
            tag("textarea", rows=1, spellcheck="false", data_field=json.dumps([name, _to_edit(value)])),
        )
        for name, value in request.args.items()
    )
    edit = tag("button", "Edit", type="button", data_action="edit") if request.args else None
    reason = tag("input", name="reason", placeholder="Reason, if you decline", aria_label="Reason", autocomplete="off")
    approve = tag("button.primary", "Approve", type="button", data_action="approve")
    return [tag("div.fields", fields), tag("footer", approve, edit, _decline(), reason)]


def _is_plain(value: Any) -> bool:
    """Whether a text box can show this argument as it is. A box has one kind of line end, and hides no character."""
    if not isinstance(value, str):
        return False
    return is_visible(value.replace("\r\n", "\n") if value.count("\r\n") == value.count("\n") else value)


def _to_edit(value: Any) -> str:
    """Any other argument is edited as JSON, with an escape for each character that cannot be seen."""
    if _is_plain(value):
        return str(value).replace("\r\n", "\n")
    text = json.dumps(value, ensure_ascii=False, indent=2, default=str)
    return text if is_visible(text) else "".join(char if is_visible(char) else json.dumps(char)[1:-1] for char in text)


def edited(name: str, value: Any, typed: str) -> Any:
    """What an argument becomes when its box holds `typed`. A text keeps its kind of line ends."""
    if _is_plain(value):
        return typed.replace("\n", "\r\n") if "\r\n" in value else typed
    try:
        return msgspec.json.decode(typed)
    except (ValueError, RecursionError):
        raise ConfigError(f'{name} must be JSON, such as 12.5, true, null, "text" or [1, 2]') from None


def _question_controls(choices: list[str]) -> list[Html | None]:
    buttons = (
        tag("button", choice, type="button", data_action="choose", data_choice=json.dumps(choice)) for choice in choices
    )
    reply = tag("input", name="reply", placeholder="Your answer", aria_label="Your answer", autocomplete="off")
    send = tag("button.primary", "Answer", type="button", data_action="approve")
    return [tag("div.choices", buttons) if choices else None, tag("footer", reply, send, _decline())]


def _decline() -> Html:
    return tag("button", "Decline", type="button", data_action="decline")
