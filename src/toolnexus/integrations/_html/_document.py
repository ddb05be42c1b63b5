"""A stored run as one page, which has no script and loads nothing."""

import time
from importlib.resources import files

from ...stores import RunView
from ._board import Board, PageNode
from ._markup import Html, tag, variables
from ._meters import Caps, meters
from ._requests import request_card
from ._transcript import ending, transcript
from ._tree import axis, row, tally
from ._words import gist, seconds, status_word

MARK = tag("meta", name="generator", content="toolnexus")
OPEN_UP_TO = 20  # transcripts; more start folded

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"


def stylesheet() -> str:
    return (files(__package__) / "run.css").read_text(encoding="utf-8")


def render_document(run: RunView) -> str:
    board = Board.of(run)
    nodes = list(board.root.subtree())[1:]
    status = "cut off" if run.status == "running" and not run.owned else run.status
    began = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(run.created))
    states = ", ".join(f"{number:,} {state}" for state, number in tally(nodes))
    length, labels = axis(board.now())
    rows = (row(node, live=False, with_errors=True, href=f"#agent-{number}") for number, node in enumerate(nodes))
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        MARK,
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{run.run_id} · toolnexus"),
        tag("style", Html(stylesheet())),
    )
    body = tag(
        "body.document",
        tag("h1", run.run_id, " ", tag("span.state", status, data_status=status)),
        tag("p.dim", f"{began} · {seconds(board.now())} of work · agents: {states or 'none'}"),
        tag("div.meters", meters(board, Caps(), live=False)),
        (request_card(request, live=False) for request in board.requests.values()),
        tag("h2", "Timeline"),
        tag("div.tree.timeline", labels, rows, **variables(False, origin=0, length=length, now=board.now())),
        tag("p.dim", "Thick bars are turns, and thin ones are tool calls. Time in which nothing ran is left out."),
        tag("h2", "Transcripts"),
        (_section(board, node, number, len(nodes) <= OPEN_UP_TO) for number, node in enumerate(nodes) if node.entries),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _section(board: Board, node: PageNode, number: int, is_open: bool) -> Html:
    title = tag("span.dot"), tag("b", node.id.removeprefix("root/")), tag("span", gist(node.prompt))
    said = (html for _, html in transcript(node, whole=True, with_errors=True))
    entries = tag("div.transcript", said, ending(board, node, Caps(), with_errors=True), id=f"agent-{number}")
    return tag("details.agent", tag("summary", title, data_status=status_word(node.status)), entries, open=is_open)
