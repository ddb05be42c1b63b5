"""`--samples`: one result from the several that a row has."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from .._text import to_json

Result = dict[str, Any]  # as in a line of the results


def comparable(value: Any) -> str:
    """The same for answers that differ only in letter case, in spaces, or as 2 does from 2.0."""
    if isinstance(value, str):
        return json.dumps(" ".join(value.split()).casefold())
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, sort_keys=True)


class Votes:
    """Keeps a row's samples until all have come."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._waiting: defaultdict[int, dict[int, Result]] = defaultdict(dict)

    def add(self, row: int, sample: int, result: Result) -> Result | None:
        """Return the row's result, once this is the last of its samples."""
        if self._samples == 1:
            return result
        self._waiting[row][sample] = result
        if len(self._waiting[row]) < self._samples:
            return None
        return _combined([result for _, result in sorted(self._waiting.pop(row).items())])

    def give_up_on_others(self, row: int) -> None:
        """For samples that come in the order of their rows, where some are missing."""
        for other in self._waiting.keys() - {row}:
            del self._waiting[other]


def _combined(results: Sequence[Result]) -> Result:
    """A row has an answer only if each sample has. Otherwise it has the status of the first that does not."""
    costs = [each["cost_usd"] for each in results]
    sums = {name: sum(each[name] for each in results) for name in ("total_tokens", "estimated_tokens", "turns")}
    sums["cost_usd"] = None if None in costs else float(sum(Decimal(str(cost)) for cost in costs))
    sums["usage"] = {name: sum(each["usage"][name] for each in results) for name in results[0]["usage"]}
    sums |= {name: [one for each in results for one in each[name]] for name in ("requests", "handle_ids")}
    if failed := [each for each in results if each["status"] not in ("done", "stale")]:
        return failed[0] | sums
    first = next((each for each in results if each["status"] == "stale"), results[0])
    outputs = [each["output"] for each in results]
    if all(output is None for output in outputs):
        texts = [each["text"] for each in results]
        text, share = _most_common(texts)
        return first | sums | {"text": text, "agreement": share, "samples": texts}
    output, agreement = _vote(outputs)
    return first | sums | {"text": to_json(output), "output": output, "agreement": agreement, "samples": outputs}


def _vote(outputs: Sequence[Any]) -> tuple[Any, float | Mapping[str, float]]:
    """Objects are voted on field by field."""
    if not all(isinstance(output, dict) for output in outputs):
        return _most_common(outputs)
    fields = dict.fromkeys(field for output in outputs for field in output)
    votes = {field: _most_common([output.get(field) for output in outputs]) for field in fields}
    return {field: value for field, (value, _) in votes.items()}, {field: share for field, (_, share) in votes.items()}


def _most_common(values: Sequence[Any]) -> tuple[Any, float]:
    """The value, and its share of the votes. The earliest wins a tie."""
    forms = list(map(comparable, values))
    [(form, votes)] = Counter(forms).most_common(1)
    return values[forms.index(form)], round(votes / len(values), 3)
