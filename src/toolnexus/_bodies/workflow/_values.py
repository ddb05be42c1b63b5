"""Values as the text that a journal keeps, and back.

The function is always given the value that has been read back, so that its first run sees what a replay will see.
"""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

from ..._journal._state_parts import Content
from ..._values._errors import ConfigError, describe
from ..._values._json import to_plain
from ..._values._media import Document, Image, kind_of, to_content, url_of
from ..._values._text import check_length, encodable
from ...tools._hints import Hint
from ...tools._signature import innermost, resolver

# Unlike msgspec, `json` gives NaN and the infinities back as they were.
_write = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_write_sorted = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


def plain(what: str, value: object) -> Any:
    """The value in dicts, lists and scalars. Raises `ConfigError`."""
    try:
        return to_plain(value)
    except (TypeError, ValueError, RecursionError) as error:
        if "AgentRuntime" in str(error):
            raise ConfigError(f"{what} cannot be stored, since it has a TaskResult: use its text or output") from None
        raise ConfigError(f"{what} cannot be stored: {describe(error)}. Pass such a thing in deps") from None


def as_json(value: Any) -> str:
    return encodable(_write(value))


def canonical(value: Any) -> str:
    """The same text for equal values, whatever the order of their keys."""
    return _write_sorted(value)


def in_order(value: Any) -> Any:
    """The value with each set as a sorted list, since every process orders a set in its own way."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=lambda member: canonical(plain("a member of a set", member)))
    if type(value) in (list, tuple):
        return [in_order(item) for item in value]
    return {key: in_order(item) for key, item in value.items()} if type(value) is dict else value


def evaluated(what: str, hint: Any, function: Callable[..., Any], scope: Mapping[str, Any]) -> Any:
    """One of the function's annotations as a type, or `Any` if it has none. Raises `ConfigError`."""
    try:
        return Any if hint is inspect.Signature.empty else resolver(innermost(function)[0], scope)(hint)
    except NameError as error:
        raise ConfigError(f"{what} has an annotation that cannot be evaluated: {error}") from None


class ValueType:
    """One annotation. A string is kept as it is, `None` as no text, and any other value as JSON."""

    def __init__(self, what: str, annotation: Any) -> None:
        self._what, self.annotation = what, annotation
        defs: dict[str, Any] = {}
        try:
            self._hint = Hint(annotation)
            self.schema = self._hint.schema(defs) | ({"$defs": defs} if defs else {})
        except Exception as error:
            raise ConfigError(f"{what} is a {annotation!r}, which cannot be stored: {describe(error)}") from None
        self._is_always_text = self.schema.get("type") == "string"

    def dump(self, value: object) -> tuple[str, bool]:
        """Its text, and whether that is the value itself and no JSON. Raises `ConfigError`."""
        stored = plain(self._what, value)
        text = encodable(stored if isinstance(stored, str) else "" if stored is None else _write(stored))
        if self._is_always_text and not isinstance(stored, str):
            raise ConfigError(f"{self._what} must be a {self._name()}, not {type(value).__name__}")
        self.load(text, is_text := isinstance(stored, str))
        return text, is_text

    def load(self, text: str, is_text: bool) -> Any:
        """Raises `ConfigError` for a text that does not fit the annotation."""
        stored = text if is_text or self._is_always_text else _from_json(text)
        try:
            return stored if type(stored) is self._hint.exact else self._hint.convert(stored)
        except Exception as error:  # also from a validator of the user's
            where = getattr(error, "where", "")
            raise ConfigError(f"{self._what}{where} does not fit {self._name()}: {describe(error)}") from None

    def _name(self) -> str:
        return self.annotation.__name__ if isinstance(self.annotation, type) else str(self.annotation)


class PromptType:
    """An input that is a prompt: text, or with `takes_media` also images and documents."""

    schema = None

    def __init__(self, what: str, *, takes_media: bool, takes_values: bool = False) -> None:
        self._what, self._takes_media, self._takes_values = what, takes_media, takes_values

    def to_content(self, given: object) -> Content:
        if self._takes_values and not _is_prompt(given):
            return [{"type": "text", "text": as_json(plain(self._what, in_order(given))), "json": True}]
        return self._checked(to_content(given))

    def from_content(self, content: Content) -> Any:
        if isinstance(self._checked(content), str):
            return content
        parts: Any = content
        if parts[0].get("json"):
            return json.loads(parts[0]["text"])
        media = {"image": Image, "document": Document}
        return [media[kind].from_url(url_of(part)) if (kind := kind_of(part)) else part["text"] for part in parts]

    def _checked(self, content: Content) -> Content:
        if not (isinstance(content, str) or self._takes_media):
            raise ConfigError(f"{self._what} is a str, so it takes no image or document: annotate it as Prompt")
        return content


class TypedInput(ValueType):
    """An input of any other type. It is given as a value, or as JSON."""

    def to_content(self, given: object) -> Content:
        """A value and its JSON give the same content, so that either finds a stored run again."""
        stored = _from_json(given) if isinstance(given, str) else plain(self._what, in_order(given))
        if self._is_always_text and not isinstance(stored, str):
            stored = str(given)
        text = encodable(stored if self._is_always_text else _write(stored))
        check_length(self._what, len(text))
        if stored is given and isinstance(given, str) and self.schema.get("type") in ("object", "array"):
            raise ConfigError(f"{self._what} must be a {self._name()} as JSON, and this is no JSON: {given!r:.80}")
        self.load(text, False)
        return text

    def from_content(self, content: Content) -> Any:
        if not isinstance(content, str):
            raise ConfigError(f"{self._what} is a {self._name()}, so it takes no image or document")
        return self.load(content, False)


def _from_json(text: str) -> Any:
    """Text that is no JSON stands for itself, as a date or a choice does that somebody has typed."""
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError):
        return text


def _is_prompt(given: object) -> bool:
    media = Image | Document
    return isinstance(given, str | media) or (isinstance(given, list) and any(isinstance(it, media) for it in given))
