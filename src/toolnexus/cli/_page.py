"""A stored run as one page, which has no script and loads nothing."""

import html
from collections.abc import Iterator

from ..stores import RunView, Span, StoredHandle
from ._board import short_id
from ._stored import calls, duration, handle_status, summary, transcript
from ._text import clean, exact, to_json, tokens

MARK = '<meta name="generator" content="toolnexus">'

_STYLE = """
:root { color-scheme: light dark; --dim: #6b7280; --line: #8884; --ok: #1a8f4a; --bad: #d23c3c; --wait: #b7791f;
        --tool: #3b74d9; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; margin: 0; overflow-wrap: anywhere; } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem; }
a { color: inherit; } p, th, dt, .dim { color: var(--dim); font-weight: normal; }
table { width: 100%; border-collapse: collapse; } .wide { overflow-x: auto; }
th, td { padding: .3rem .8rem .3rem 0; text-align: left; white-space: nowrap; border-bottom: 1px solid var(--line); }
.number { text-align: right; font-variant-numeric: tabular-nums; }
.time { width: 100%; min-width: 14rem; padding-right: 0; } .axis { display: flex; justify-content: space-between; }
.lane { position: relative; height: 1.2rem; }
.lane i { position: absolute; min-width: 3px; border-radius: 2px; background: currentColor; }
.turn { top: 0; height: 50%; } .lane .tool { top: 62%; height: 38%; }
.done { color: var(--ok); } .tool.done, .key { color: var(--tool); } .error, .failed { color: var(--bad); }
.pending, .incomplete, .interrupted, .unknown, .cut, .limit { color: var(--wait); }
details { border-bottom: 1px solid var(--line); padding: .4rem 0; } summary { cursor: pointer; }
dl { display: grid; grid-template-columns: 5rem minmax(0, 1fr); gap: .4rem .8rem; } dt { text-align: right; }
dd { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere; max-height: 24rem; overflow-y: auto;
     font: 13px/1.75 ui-monospace, monospace; }
"""
_OPEN_UP_TO = 20  # transcripts; more start folded


def render_page(run: RunView) -> str:
    start = min((span.start for handle in run.handles for span in handle.spans), default=run.created)
    end = max([run.updated, *(span.end or span.start for handle in run.handles for span in handle.spans)])
    length = max(end - start, 1e-3)
    ticks = "".join(f"<span>{duration(length * part / 4)}</span>" for part in range(5))
    rows = "\n".join(_row(run, number, handle, start, length) for number, handle in enumerate(run.handles))
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">{MARK}
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{_text(run.run_id)} · toolnexus</title><style>{_STYLE}</style></head>
<body><h1>{_text(run.run_id)}</h1><p>{_text(summary(run))}</p>
<h2>Timeline</h2>
<div class="wide"><table><tr><th>Agent<th>Status<th class="number">Spent, with its children
<th class="time"><div class="axis">{ticks}</div>
{rows}
</table></div>
<p>The upper bars are turns: <span class="done">done</span>, <span class="pending">stopped or waiting</span>,
<span class="error">failed</span>. The lower ones are <span class="key">tool calls</span>. Point at one for more.</p>
<h2>Transcripts</h2>
{"".join(_transcripts(run))}
</body></html>
"""


def _text(text: str) -> str:
    return html.escape(clean(text))


def _row(run: RunView, number: int, handle: StoredHandle, start: float, length: float) -> str:
    status = _text(handle_status(run, handle))
    name = _text(handle.id.rpartition("/")[2])
    return (
        f'<tr><td style="padding-left: {handle.id.count("/") - 1}rem"><a href="#agent-{number}">{name}</a>'
        f'<td class="{status}">{status}<td class="number">{tokens(handle.total_tokens, handle.estimated_tokens)}'
        f'<td class="time"><div class="lane">{"".join(_bar(span, start, length) for span in handle.spans)}</div>'
    )


def _bar(span: Span, start: float, length: float) -> str:
    took = (span.end or start + length) - span.start
    title = _text(f"{span.tool or 'turn'}: {span.status or 'unfinished'}, {duration(took)}")
    kind = f"{'tool' if span.tool else 'turn'} {_text(span.status or 'unknown')}"
    place = f"left: min({(span.start - start) / length:.2%}, 100% - 3px); width: {took / length:.2%}"
    return f'<i class="{kind}" style="{place}" title="{title}"></i>'


def _transcripts(run: RunView) -> Iterator[str]:
    for number, handle in enumerate(run.handles):
        entries = list(transcript(handle))
        entries += [("pending", exact(f"{each.id}: {each.tool} {to_json(each.args)}")) for each in handle.requests]
        said = "".join(f'<dt class="{_text(label)}">{_text(label)}<dd>{_text(text)}</dd>' for label, text in entries)
        yield (
            f"<details{' open' * (len(run.handles) <= _OPEN_UP_TO)}><summary><b>{_text(short_id(handle.id))}</b> "
            f'<span class="dim">{calls(handle)}</span></summary><dl id="agent-{number}">{said}</dl></details>\n'
        )
