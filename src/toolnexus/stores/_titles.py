"""A run's title, which is the first line of its first prompt. It is found without reading the whole run."""

import contextlib
from collections.abc import Sequence

import msgspec

from .._journal._state_parts import Content
from .._values._media import text_of
from ._media import without_media
from ._tables import Connection, Run

MAX_CHARS = 200
BATCHES_SEARCHED = 3  # a host may flush between a spawn and its first wake
RUNS_PER_QUERY = 200


class _Record(msgspec.Struct):
    prompt: Content | None = None  # only the records of a new child and of a wake have one


def title_of(prompt: Content) -> str:
    return text_of(prompt).lstrip()[:MAX_CHARS].partition("\n")[0].rstrip()


def of_runs(db: Connection, run_ids: Sequence[str]) -> dict[str, str]:
    """Find the runs' titles. A run has none if it has no prompt yet, or if its start is damaged."""
    decode, found = msgspec.json.Decoder(list[tuple[float, str, _Record]]).decode, dict[str, str]()
    for start in range(0, len(run_ids), RUNS_PER_QUERY):
        wanted = {Run(run_id).key: run_id for run_id in run_ids[start : start + RUNS_PER_QUERY]}
        for number in range(1, BATCHES_SEARCHED + 1):
            sql = (
                f"SELECT run, body FROM toolnexus_batches WHERE number = ? AND run IN ({', '.join('?' * len(wanted))})"
            )
            for key, body in db.execute(sql, (number, *wanted)) if wanted else ():
                with contextlib.suppress(TypeError, ValueError, RecursionError, StopIteration):
                    prompts = (record.prompt for _, _, record in decode(without_media(body)))
                    title = title_of(next(prompt for prompt in prompts if prompt is not None))
                    found[wanted.pop(key)] = title
    return found
