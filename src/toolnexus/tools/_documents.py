"""Reading the small files that people write by hand."""

import re
from pathlib import Path

from .._values._errors import ConfigError

MAX_BYTES = 4 * 2**20


def read_document(path: Path) -> str:
    """The text, with any line ends as `\\n`. Raises `ConfigError`, whose message does not name the file."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)  # a pipe or a device has no size to ask for
        if len(data) > MAX_BYTES:
            raise ConfigError(f"it is over {MAX_BYTES >> 20} MiB")
        text = re.sub(r"\r\n?", "\n", data.decode("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"it cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8; save the file with the encoding UTF-8") from None
    if "\0" in text:
        raise ConfigError("it has NUL bytes, so it is damaged or not UTF-8; save it with the encoding UTF-8")
    if not text.strip():
        raise ConfigError("it is empty")
    return text


def plain_key(key: object) -> str:
    """One spelling for `mcpServers`, `mcp_servers` and `MCP-Servers`."""
    return re.sub(r"[-_\s]", "", str(key)).lower()


def as_flag(key: str, value: object) -> bool:
    """A setting that is true or false, in JSON's or YAML's words. Anything else raises `ConfigError`."""
    word = str(value).strip().lower() if isinstance(value, str | int) else None
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise ConfigError(f"{key} must be true or false")
