"""What some endpoints insist on and others refuse, and how to tell which kind an endpoint is.

A gateway hides the provider's host and may rename its models, so an address or a name is only a first guess. What
settles it is a refusal: its text switches a quirk on or off, and the request is made again. To add a quirk, give it
a row here, and have the codec ask `Ask.has` for it.
"""

import re

import attrs


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text or "(?!)", re.IGNORECASE | re.DOTALL)


def _unknown(field: str) -> str:
    """The ways in which servers say that they do not know a field."""
    before = r"(unsupported|unrecognized|unknown|unexpected|extra)[ _](param|request arg|field|name|key|input|forbid)"
    after = r"(is unsupported|not supported|not permitted|not allowed)"
    return rf"{before}.{{0,80}}\b({field})\b|\b({field})\b.{{0,60}}{after}"


@attrs.frozen(eq=False)
class Quirk:
    """One way to write a request differently. Each pattern matches nothing unless it is given."""

    what: str  # for the log
    guess: re.Pattern[str] = attrs.field(default="", converter=_pattern)  # searched in "<address> <model>"
    on: re.Pattern[str] = attrs.field(default="", converter=_pattern)  # searched in a refusal
    off: re.Pattern[str] = attrs.field(default="", converter=_pattern)
    lasting: bool = True  # true of the model, and so remembered; not just of this conversation


NEWER_CAP = Quirk(
    "max_completion_tokens in place of max_tokens",
    guess=r"//(\w+\.)?api\.openai\.com/|\.azure\.com/| (o\d|gpt-([5-9]|[1-2]\d))",
    on=r"'max_tokens'.{0,200}max_completion_tokens",
    off=_unknown("max_completion_tokens"),
)
NO_STREAM_OPTIONS = Quirk("no stream_options", guess=r"//api\.mistral\.ai/", on=_unknown("stream_options"))
SHORT_IDS = Quirk(
    "tool call ids of nine letters and digits",
    guess=r"(mis|mix|magis|codes|devs|minis|pix)tral",
    on=r"tool.call.id.{0,200}length (of )?9",
)
REASONING_ON_EVERY_ANSWER = Quirk(
    "reasoning_content on every assistant message",
    guess="deepseek",
    on=r"reasoning_content.{0,80}(passed back|missing|required)|missing.{0,20}reasoning_content",
    off=_unknown("reasoning_content"),
)
SIGNED_CALLS = Quirk(
    "a placeholder for a missing thought signature",
    guess=r"gemini|//generativelanguage\.googleapis\.com/",
    on=r"missing.{0,20}thought.?signature",
    off=_unknown("extra_content"),
)
ALTERNATING_ROLES = Quirk(
    "user and assistant messages strictly in turn",
    guess=r"(mis|mix|magis|codes|devs|minis|pix)tral|gemma",
    on=r"(role|user|message|conversation).{0,60}\balternat(e|ing)\b"
    r"|successive user or assistant|system message must be at the beginning",
)
PDF_AS_IMAGE = Quirk(
    "a PDF in an image_url part",
    guess=r"//(generativelanguage|[\w-]*aiplatform)\.googleapis\.com/",
    on=r"invalid content part type: file",
)
TOOLS_AS_RESPONSES = Quirk(
    "the Responses API for requests with tools",
    on=r"tools.{0,300}\buse (the )?(/v1/responses|responses api)",
)
TOOLS_WITHOUT_REASONING = Quirk(
    "reasoning_effort 'none' for requests with tools",
    on=r"tools.{0,300}reasoning_effort to .?none",
)
NO_OLD_REASONING = Quirk(
    "none of the reasoning so far",
    on="|".join(
        (
            r"invalid.{0,30}(signature|data).{0,30}thinking|bound to a different conversation",  # Claude
            r"thinking.{0,60}cannot be modified",
            r"thought.?signature",  # Gemini
            r"encrypted.content|item with id .?rs_|required .?reasoning.? item",  # the Responses API
            _unknown("reasoning_content|reasoning_details|extra_content"),  # another model at the same gateway
        )
    ),
    lasting=False,
)
NO_THINKING = Quirk(
    "thinking switched off, since the calls so far have none",
    on=r"expected .?thinking.? or .?redacted_thinking|content\[\]\.thinking.{0,80}passed back",
    lasting=False,
)
NO_CONTAINER = Quirk(
    "a new container",
    on=r"container.{0,100}(expired|not found)",
    lasting=False,
)

CLAUDE_AT_OPENROUTER = Quirk("Anthropic's cache marks in a chat request", guess=r"//openrouter\.ai/.* ~?anthropic/")
NO_CACHE_MARKS = Quirk(
    "no cache marks",
    # A system prompt that bears a mark is a list of blocks, where some servers take only a string.
    on=r"cache.?control|prompt.cach|\bsystem\b.{0,80}\bstr(ing)?\b|\bstr(ing)?\b.{0,80}\bsystem\b",
)
# A 401 does not say which header was wanted, so `Draft.move_key` tries the other.
BEARER_TOKEN = Quirk("the key of an `api_key` function as a bearer token", guess=r"\.azure\.com/")
# Refusals of media have too many wordings for a pattern, so `_adapt.py` tries these two after all the others.
NO_NEW_MEDIA = Quirk("none of the media that came since the last answer", lasting=False)
NO_OLD_MEDIA = Quirk("none of the media from before the last answer", lasting=False)

# Where a refusal fits several, the first that changes the request is tried first.
QUIRKS = (
    NEWER_CAP,
    NO_STREAM_OPTIONS,
    SHORT_IDS,
    REASONING_ON_EVERY_ANSWER,
    SIGNED_CALLS,
    ALTERNATING_ROLES,
    PDF_AS_IMAGE,
    TOOLS_AS_RESPONSES,
    TOOLS_WITHOUT_REASONING,
    NO_OLD_REASONING,
    NO_THINKING,
    NO_CONTAINER,
    NO_CACHE_MARKS,
)
