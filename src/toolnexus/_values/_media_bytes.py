"""Detects the type of an image or a PDF from its bytes, and estimates how many tokens it takes.

Only headers are read. No picture is decoded, so a small file that claims huge dimensions costs nothing.
"""

import io
import re
from collections.abc import Iterator

PDF = "application/pdf"
UNSEEN_IMAGE_TOKENS = 1600  # for one whose size is unknown, as behind a URL
PAGE_TOKENS = 2500  # providers give the model each page twice: as text, and as a picture
UNSEEN_PAGES = 5
HEADER_BYTES = 384 * 1024  # enough to get past a photo's metadata to its dimensions

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    PDF: rb"(\xef\xbb\xbf|.{0,1024}?[\r\n\0])?[ \t]{0,64}%PDF-\d",  # readers skip some lines before the header
}
IMAGE_TYPES = tuple(name for name in _SIGNATURES if name != PDF)

_PIXELS_PER_TOKEN = 750
_LONGEST_EDGE = 1568  # providers scale a larger image down to about this
_LEAST_IMAGE_TOKENS = 85
_MAX_OBJECT_STREAMS = 1024
_MAX_INFLATED = 8 * 1024 * 1024


def sniff(data: bytes) -> str | None:
    """The media type that the bytes begin like, if it is one of ours."""
    return next((name for name, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def image_tokens(data: bytes) -> int:
    import imagesize

    width, height = imagesize.get(io.BytesIO(data[:HEADER_BYTES])) if sniff(data) else (0, 0)
    if width <= 0 or height <= 0:
        return UNSEEN_IMAGE_TOKENS
    scale = min(1.0, _LONGEST_EDGE / max(width, height))
    return max(_LEAST_IMAGE_TOKENS, round(float(width * height * scale**2 / _PIXELS_PER_TOKEN)))


def pdf_tokens(data: bytes) -> int:
    pages = sum(len(re.findall(rb"/Type\s{0,8}/Page(?![A-Za-z])", objects)) for objects in _pdf_objects(data))
    return (pages or UNSEEN_PAGES) * PAGE_TOKENS


def _pdf_objects(data: bytes) -> Iterator[bytes]:
    """The file, and then its compressed object streams, where PDF 1.5 and later may keep the pages."""
    import zlib

    yield data
    room = _MAX_INFLATED
    starts = re.finditer(rb"/ObjStm\b.{0,256}?stream\r?\n", data, re.DOTALL)
    for _, start in zip(range(_MAX_OBJECT_STREAMS), starts, strict=False):
        try:
            objects = zlib.decompressobj().decompress(memoryview(data)[start.end() : start.end() + 2**18], room)
        except zlib.error:  # encrypted, or another filter
            continue
        yield objects
        if (room := room - len(objects)) <= 0:
            return
