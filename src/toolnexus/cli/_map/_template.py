"""Text with `{column}` in it, for prompts and for the paths of attachments."""

import re
from collections.abc import Mapping

# {name}, or {{name}} for those very characters. Other braces, as in a sample of JSON, are plain text.
_FIELD = re.compile(r"\{(\{[^{}\"':\n]+\})\}|\{([^{}\"':\n]+)\}")


def fields_in(template: str) -> list[str]:
    return [match[2] for match in _FIELD.finditer(template) if match[2]]


def fill(template: str, texts: Mapping[str, str]) -> str:
    return _FIELD.sub(lambda match: match[1] or texts[match[2]], template)
