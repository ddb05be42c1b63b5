"""How well a passage fits a question, by its words alone."""

import itertools
import re
from collections.abc import Mapping

_COMMON = """
    a about all an and any anything are as at be been but by can could describe did do does done explain file files
    folder for from get give had happen happens has have here how i if in into is it its many me mean means much my
    of on or our out please project repo repository s say says should show so summarise summarize t tell than that
    the their them then there these they this to up us was we were what when where which who whom whose why will
    with work works would you your
"""
_SKIPPED = frozenset(_COMMON.split())
_ENDING = re.compile(r"(?<=[a-z]{3})(ations?|ings?|ments?|als?|ie[sd]|e[sd]?|(?<!s)s|y)$")
_LINK_TARGET = re.compile(r"\]\([^\s()]*\)")
_UNSPACED = "\u3040-\u30ff\u4e00-\u9fff"  # scripts with no spaces, which are matched by pairs of characters


class Query:
    """`words` maps the stem of each word that matters to that word."""

    def __init__(self, question: str) -> None:
        spoken = re.findall(rf"[^\W_{_UNSPACED}]+", question.casefold())
        pairs = re.findall(rf"(?=([{_UNSPACED}]{{2}}))", question)
        self.words = {_stem(word): word for word in spoken + pairs if word not in _SKIPPED}
        self._patterns = {stem: _pattern(stem) for stem in self.words}
        self._phrases = {f"{a} {b}" for a, b in itertools.pairwise(spoken) if not {a, b} <= _SKIPPED}

    def score(self, text: str, context: str, weights: Mapping[str, float]) -> float:
        """0 unless it has a third of the words. One that is only in the file's name or the heading counts less."""
        text, context = _LINK_TARGET.sub("]", text.casefold()), context.casefold()
        inside = {stem for stem, pattern in self._patterns.items() if stem in text and pattern.search(text)}
        around = {stem for stem, pattern in self._patterns.items() if stem in context and pattern.search(context)}
        if 3 * len(inside | around) < len(self.words):
            return 0
        score = sum(weights[stem] * min(len(self._patterns[stem].findall(text)), 3) ** 0.2 for stem in inside)
        score += sum(weights[stem] * (0.4 if stem in inside else 0.7) for stem in around)
        flat = " ".join(text.split())
        score *= 1 + 0.25 * sum(phrase in flat for phrase in self._phrases)
        fragment = len(flat) < 25 or flat.startswith("|")  # a few words, or a table's row, say less when quoted alone
        return score * (0.7 if fragment else 1) / (1 + len(flat) / 3000)


def _stem(word: str) -> str:
    stem = _ENDING.sub("", word)
    return stem if stem == word else re.sub(r"(?<=[a-z]{2})([b-df-hj-np-tv-z])\1$", r"\1", stem)


def _pattern(stem: str) -> re.Pattern[str]:
    """A long stem matches any word that it begins, and a short one only its own forms."""
    if not stem.isascii():
        return re.compile(re.escape(stem))
    ending = "" if len(stem) > 4 else rf"{stem[-1]}?(?:ations?|ings?|ments?|als?|ie[sd]|e[sdr]?|s|y)?(?![a-z0-9])"
    return re.compile(rf"(?<![a-z0-9]){stem}{ending if not stem.isdigit() else '(?![0-9])'}")
