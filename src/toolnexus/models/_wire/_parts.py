"""Images and documents as each wire format takes them, from the transcript's parts in OpenAI's chat shape.

A part that a hook wrote in another shape is passed on as it is.
"""

from ..._values._media import kind_of, split_data_url, url_of
from ._json import Json


def for_anthropic(part: Json) -> Json:
    if part.get("type") not in ("image_url", "file"):
        return part
    url = url_of(part)
    if url.startswith("data:"):
        media_type, data = split_data_url(url)
        source = {"type": "base64", "media_type": media_type, "data": data}
    else:
        source = {"type": "url", "url": url} if url else {"type": "file", "file_id": part["file"]["file_id"]}
    return {"type": kind_of(part), "source": source}


def pdf_as_image(part: Json) -> Json:
    """Gemini's chat API has no `file` part."""
    is_pdf = part.get("type") == "file" and url_of(part)
    return {"type": "image_url", "image_url": {"url": url_of(part)}} if is_pdf else part


def for_responses(part: Json) -> Json:
    match part.get("type"):
        case "text":
            return part | {"type": "input_text"}
        case "image_url":
            detail = part["image_url"].get("detail") if isinstance(part["image_url"], dict) else None
            return {"type": "input_image", "image_url": url_of(part), "detail": detail or "auto"}
        case "file" if url_of(part).lower().startswith(("http://", "https://")):
            return {"type": "input_file", "file_url": url_of(part)}
        case "file":
            return {"type": "input_file", **part["file"]}
    return part
