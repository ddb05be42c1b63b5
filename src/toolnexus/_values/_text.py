"""Rules for text that comes from outside."""

import re

from ._errors import ConfigError

MAX_PROMPT_CHARS = 10_000_000  # about 2.5 million tokens

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def check_name(what: str, name: object) -> str:
    """Refuse a name that some provider would."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigError(f"{what} name {name!r} must be 1 to 64 letters, digits, '_' or '-'")
    return name


def encodable(text: str) -> str:
    """Spell out lone surrogates, as in undecodable file names, which no request or journal could hold."""
    return text if type(text) is str and text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def check_length(what: str, length: int) -> None:
    if length > MAX_PROMPT_CHARS:
        raise ConfigError(f"{what} is too long: {length:,} characters, over the limit of {MAX_PROMPT_CHARS:,}")
