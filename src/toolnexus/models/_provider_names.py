"""Whose API an endpoint is, by the names that OpenTelemetry's GenAI conventions give to providers."""

import fnmatch
import functools
from urllib.parse import urlsplit

_BY_HOST = {
    "*.openai.azure.com": "azure.ai.openai",
    "*.azure.com": "azure.ai.inference",
    "bedrock*.amazonaws.com": "aws.bedrock",
    "generativelanguage.googleapis.com": "gcp.gemini",
    "*aiplatform.googleapis.com": "gcp.vertex_ai",
    "api.deepseek.com": "deepseek",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral_ai",
    "api.perplexity.ai": "perplexity",
    "api.x.ai": "x_ai",
}


@functools.lru_cache(maxsize=64)
def provider_name(url: str, style: str) -> str:
    """An unknown host, such as a gateway, counts as the provider whose API it speaks."""
    host = urlsplit(url).hostname or ""
    known = (name for pattern, name in _BY_HOST.items() if fnmatch.fnmatchcase(host, pattern))
    return next(known, "anthropic" if style == "anthropic" else "openai")
