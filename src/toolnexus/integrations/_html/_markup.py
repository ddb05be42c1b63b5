"""The only code that writes `<`. Every string that is not `Html` is escaped, so foreign text cannot become markup."""

import functools
import html
import keyword
import re
from collections.abc import Iterable
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

# Past any of these a reply is shown as plain text, since parsing it would hold up the server.
MAX_MARKDOWN_CHARS = 50_000
MAX_BRACKETS = 2000
MAX_TABLE_CELLS = 10_000
MAX_NESTING = 20  # the parser drops what lies deeper

# Controls but for tab and line feed, the marks that reorder a line, and lone surrogates.
_DISRUPTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NOT_ASCII = re.compile(r"([^\t\n -~])")
# Unicode's default ignorable characters that Python calls printable, and the blank Braille pattern.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
_PYTHON = re.compile(  # an unfinished string ends with its line or with the code, so nothing is searched twice
    r"""(?P<comment>#.*)|(?P<string>('''|"{3})(?:\\?[\s\S])*?(?:\3|\Z)|(['"])(?:\\?.)*?(?:\4|$))"""
    rf"|(?P<number>\b\d[\w.]*)|(?P<keyword>\b(?:{'|'.join(keyword.kwlist)})\b)",
    re.MULTILINE,
)
_WEB_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)
_LINK = {"target": "_blank", "rel": "noopener noreferrer"}


class Html(str):
    """Text that is markup already."""

    __slots__ = ()


Content = str | None | Iterable["Content"]


def tag(selector: str, *children: Content, **attributes: str | int | bool | None) -> Html:
    """An element, such as `tag("span.badge", text, data_id=id)`. An attribute of `None` or `False` is left out."""
    name, _, classes = selector.partition(".")
    opening = f'{name} class="{classes.replace(".", " ")}"' if classes else name
    for key, value in attributes.items():
        if value is not None and value is not False:
            opening += f' {key.replace("_", "-")}="{"" if value is True else html.escape(_spelled_out(str(value)))}"'
    return Html(f"<{opening}>" if name in ("br", "img", "input", "meta") else f"<{opening}>{join(children)}</{name}>")


def join(content: Content) -> Html:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(html.escape(_spelled_out(content)))
    return Html("".join(map(join, content or ())))


def variables(live: bool, **values: float | None) -> dict[str, str]:
    """The attribute that sets these CSS variables. The console's policy forbids `style`, so its script applies them."""
    text = ";".join(f"--{name}:{round(value, 4)}" for name, value in values.items() if value is not None)
    return {"data_style" if live else "style": text}


def verbatim(text: str) -> Html:
    """For text that a person is to approve: each character that cannot be seen is shown by its number."""
    pieces = [text] if is_visible(text) else _NOT_ASCII.split(text)
    return join(
        tag("mark", f"U+{ord(piece):04X}") if place % 2 and not is_visible(piece) else piece
        for place, piece in enumerate(pieces)
    )


def python(code: str) -> Html:
    """A script, with its syntax marked."""
    code, parts, at = code.strip("\n"), list[Html](), 0
    for match in _PYTHON.finditer(code):
        parts += verbatim(code[at : match.start()]), tag(f"span.{match.lastgroup}", verbatim(match[0]))
        at = match.end()
    return tag("pre.python", parts, verbatim(code[at:]))


def is_visible(text: str) -> bool:
    """Whether a reader sees every character. Tabs and line feeds count as seen."""
    return text.replace("\n", "").replace("\t", "").isprintable() and not _BLANK.search(text)


def link(address: str, text: Content) -> Html:
    """Only a web or mail address becomes a link."""
    return tag("a", text, href=address, **_LINK) if _WEB_ADDRESS.match(address) else join(text)


def markdown(text: str) -> Html:
    """Render Markdown. HTML stays text, and an image becomes a link, so a reply cannot make the browser fetch."""
    if len(text) <= MAX_MARKDOWN_CHARS and text.count("[") <= MAX_BRACKETS and _most_cells(text) <= MAX_TABLE_CELLS:
        parser = _parser()
        tokens = parser.parse(_spelled_out(text))
        if all(token.level < MAX_NESTING - 1 for token in tokens):
            return Html(parser.renderer.render(tokens, parser.options, {}))
    return tag("p.plain", text)


def _most_cells(text: str) -> int:
    """The parser fills up a table's short rows, so each line may become as wide as the widest near it."""
    blocks = (block.splitlines() for block in text.split("\n\n") if "|" in block)
    return sum(len(lines) * max(line.count("|") for line in lines) for lines in blocks)


def _spelled_out(text: str) -> str:
    return _DISRUPTIVE.sub(lambda match: match[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


def _address(address: str) -> str:
    """A link's text can say anything, so the reader is shown where it leads."""
    return tag("small.address", f" ({address})") if _WEB_ADDRESS.match(address) else ""


@functools.cache
def _parser() -> MarkdownIt:
    def link_open(_: object, tokens: list[Token], at: int, *rest: Any) -> str:
        address = str(tokens[at].attrs["href"])
        opening = tag("a", href=address, title=address, **_LINK) if _WEB_ADDRESS.match(address) else tag("a")
        return opening.removesuffix("</a>")

    def link_close(_: object, tokens: list[Token], at: int, *rest: Any) -> str:
        start = next(place for place in range(at, -1, -1) if tokens[place].type == "link_open")
        is_own_text = tokens[start].markup == "autolink"
        return "</a>" + ("" if is_own_text else _address(str(tokens[start].attrs["href"])))

    def image(_: object, tokens: list[Token], at: int, *rest: Any) -> str:
        address = str(tokens[at].attrs["src"])
        return link(address, f"[image: {tokens[at].content}]") + _address(address)

    def code(_: object, tokens: list[Token], at: int, *rest: Any) -> str:
        copy = tag("button.copy", type="button", data_action="copy", aria_label="Copy the code")
        return tag("div.code", tag("pre", tag("code", tokens[at].content)), copy)

    def cell_open(_: object, tokens: list[Token], at: int, *rest: Any) -> str:
        side = str(tokens[at].attrs.get("style", "")).removeprefix("text-align:")
        return tag(tokens[at].tag, data_align=side or None).partition("</")[0]

    parser = MarkdownIt("commonmark", {"html": False, "breaks": True, "maxNesting": MAX_NESTING})
    # With references, one long address could be repeated thousands of times, and an unused one would not be shown.
    parser.enable(["table", "strikethrough"]).disable("reference")
    rules = {"link_open": link_open, "link_close": link_close, "image": image, "fence": code, "code_block": code}
    for name, rule in (rules | {"th_open": cell_open, "td_open": cell_open}).items():
        parser.add_render_rule(name, rule)
    return parser
