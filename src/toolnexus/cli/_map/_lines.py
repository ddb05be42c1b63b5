"""Reading text: a prompt on each line, or JSON records."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from ... import ConfigError
from .._text import plain_key
from ._rows import MAX_CHARS, Layout, Row

NAME_THE_ENCODING = (
    "save the file as UTF-8, or name its encoding. "
    "Excel on Windows writes CSV that needs --encoding cp1252, and Unicode Text that needs --encoding utf-16"
)
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # bytes that cannot be decoded are read as these surrogates
_SPACE = re.compile(r"(?:[\s\ufeff]+|```\w*|(?://|#)[^\n]*\n)*")  # with byte order marks, code fences and comments
_decode = json.JSONDecoder(parse_constant=lambda _: None).raw_decode  # pandas writes an empty cell as NaN


def checked_lines(file: TextIO, layout: Layout) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARS + 1), ""), 1):
        _check_text(file, line, number)
        if len(line) > MAX_CHARS:
            raise ConfigError(f"line {number} has over {MAX_CHARS:,} characters")
        if number == 1:
            layout.has_bom |= line.startswith("\ufeff")
            layout.line_end = line[len(line.rstrip("\r\n")) :] or "\n"
        yield line.removeprefix("\ufeff")  # also where files were joined


def _check_text(file: TextIO, text: str, first_line: int) -> None:
    if bad := _NOT_TEXT.search(text):
        number = first_line + text.count("\n", 0, bad.start())
        fault = "has a NUL byte, so it is damaged or not" if bad[0] == "\0" else "is not"
        raise ConfigError(f"line {number} {fault} {file.encoding}: {NAME_THE_ENCODING}")


def read_text(file: TextIO, layout: Layout, wanted: Collection[str]) -> Iterator[Row]:
    for name in wanted:
        if plain_key(name) != "prompt":
            raise ConfigError(
                f"it is read as lines of text, whose only field is {{prompt}}, not {name!r}. "
                "If it has columns, pass --format csv or --format jsonl"
            )
    layout.columns, layout.width = ["prompt"], 1
    for number, line in enumerate(checked_lines(file, layout), 1):
        if (line := line.strip()) and not re.fullmatch(r"```\w*", line):
            yield Row(number, fields={"prompt": line})


def read_json(file: TextIO, layout: Layout, wanted: Collection[str]) -> Iterator[Row]:
    """JSON Lines, or an array. A record is an object, or a string that stands for `{"prompt": ...}`."""
    columns: dict[str, None] = {}
    for number, record in _JsonScanner(file).records():
        fields = {"prompt": record} if isinstance(record, str) else record
        if not isinstance(fields, dict):
            raise ConfigError(f"the record at line {number} is neither an object nor a string: make it one of those")
        columns |= dict.fromkeys(fields)
        yield Row(number, fields=fields)
    layout.columns, layout.width = list(columns), len(columns)


class _JsonScanner:
    """Goes through a file of any size a record at a time, with the longest record that is allowed always in view."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self._line = file, "", 0, 1
        self._has_more = True

    def records(self) -> Iterator[tuple[int, Any]]:
        while first := self._peek():
            if first != "[":
                yield self._record()
                continue
            self._move_to(self._at + 1)
            while self._peek() != "]":
                yield self._record()
                if self._peek() == ",":
                    self._move_to(self._at + 1)
                elif self._peek() != "]":
                    raise ConfigError(f"line {self._line} is not JSON: the array needs a ',' or a ']' there")
            self._move_to(self._at + 1)

    def _record(self) -> tuple[int, Any]:
        line = self._line
        try:
            record, end = _decode(self._text, self._at)
        except json.JSONDecodeError as error:
            if self._has_more and (error.msg.startswith("Unterminated") or error.pos - self._at >= MAX_CHARS):
                raise ConfigError(f"the record at line {line} has over {MAX_CHARS:,} characters") from None
            at = line + self._text.count("\n", self._at, error.pos)
            raise ConfigError(f"line {line} is not JSON ({error.msg.removesuffix(' at')} on line {at})") from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"line {line} is not JSON ({error})") from None
        if end - self._at > MAX_CHARS:
            raise ConfigError(f"the record at line {line} has over {MAX_CHARS:,} characters")
        self._move_to(end)
        return line, record

    def _peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            if self._has_more and len(self._text) - self._at <= MAX_CHARS:
                more, rest = self._file.read(MAX_CHARS + 2**20), self._text[self._at :]
                _check_text(self._file, more, self._line + rest.count("\n"))
                self._text, self._at, self._has_more = rest + more, 0, len(more) > MAX_CHARS
            space = _SPACE.match(self._text, self._at)
            if not (space and space[0]):
                return self._text[self._at : self._at + 1]
            self._move_to(space.end())

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._at, place)
        self._at = place
