"""What is added to a typed prompt: the files that it names with `@`, and news from the shell."""

import html
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ... import ConfigError, Document, Image
from .._terminal import note
from .._text import count
from ._diff import refuse_open_database

MAX_TEXT_BYTES = 256 * 1024
MAX_NAMES = 1000
_MEDIA = dict.fromkeys((".png", ".jpg", ".jpeg", ".gif", ".webp"), Image) | {".pdf": Document}
_MENTION = re.compile(r"""(?<![^\s(\[])@(?:"([^"\n]+)"|((?:\\ |\S)+))""")
_ADDED = '\n\n<context from="'
_STEERED = re.compile(r'<item from="user" channel="inbox">(.*?)</item>', re.DOTALL)


def context(source: str, text: str) -> str:
    """Text to append to a prompt."""
    return f'{_ADDED}{html.escape(source)}">\n{text}\n</context>'


def typed_text(message: Mapping[str, Any]) -> str:
    """What the person typed, out of a user message."""
    content = message["content"] or ""
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content[:1])
    prompt = re.split(r"(?:^|\n\n)<inbox>\n", text)[0]
    parts = [*_STEERED.findall(text), prompt]
    return "\n".join(filter(None, (part.partition(_ADDED)[0] for part in parts)))


def with_files(line: str) -> tuple[str, list[Image | Document]]:
    """The line with its text files appended, and its images and documents. Raises `ConfigError`.

    A word that names no file stays a word, as `@property` must.
    """
    text, media = line, []
    for name, path in _mentioned(line).items():
        if os.path.isdir(path):
            text += context(name, _listing(path, name))
        elif kind := _MEDIA.get(path.suffix.lower()):
            media.append(kind.from_path(path))
        else:
            text += context(name, read_text(path, name))
        note(f"Attached {name}.")
    return text, media


def read_text(path: Path, name: str) -> str:
    """A text file in any of the encodings that editors save in. Raises `ConfigError`."""
    try:
        if not path.is_file():  # opening a pipe would never return
            raise ConfigError(f"{name} is not an ordinary file")
        refuse_open_database(path)
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{name} cannot be read: {error.strerror}") from None
    if len(data) > MAX_TEXT_BYTES:
        raise ConfigError(f"{name} is over {MAX_TEXT_BYTES >> 10} KiB, too large to put in a prompt")
    try:
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    if "\0" in text:
        raise ConfigError(f"{name} is binary, and is not an image or a PDF")
    return text.replace("\r\n", "\n").removesuffix("\n")


def _listing(folder: Path, name: str) -> str:
    try:
        names = sorted(each.name + "/" * each.is_dir() for each in folder.iterdir())
    except OSError as error:
        raise ConfigError(f"{name} cannot be read: {error.strerror}") from None
    return "\n".join(
        names[:MAX_NAMES] + [f"and {count(len(names) - MAX_NAMES, 'more name')}"] * (len(names) > MAX_NAMES)
    )


def _mentioned(line: str) -> dict[str, Path]:
    found = {}
    for quoted, bare in _MENTION.findall(line):
        names: Iterable[str] = [quoted] if quoted else _less_punctuation(bare.replace("\\ ", " "))
        if name := next((each for each in names if os.path.exists(os.path.expanduser(each))), None):
            found[name] = Path(os.path.expanduser(name))
        elif quoted or re.search(r"/|\.\w+\W*$", bare):
            note(f"There is no file {quoted or bare}, so that is sent as it was typed.", "yellow")
    return found


def _less_punctuation(word: str) -> list[str]:
    """A name may end a sentence."""
    return [word, word.rstrip(".,;:!?)]'\""), word.removesuffix("'s")]
