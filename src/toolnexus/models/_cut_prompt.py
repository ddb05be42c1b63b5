"""Notices that a server has silently cut a prompt to fit its context, as Ollama does.

The only sign is a count of prompt tokens that is too small for what was sent.
"""

import re

from .._values._media import text_of
from .._values._model import CHARS_PER_TOKEN, ModelCall
from ._failure import Failure

# No tokenizer makes fewer tokens of a text than it has of these: short runs of Chinese, Japanese or Korean, and words.
_AT_LEAST_A_TOKEN = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]{1,3}|[^\W_]{1,12}")
_OLLAMAS_ADDRESS = re.compile(r":11434/|//[^/]*ollama")
_LEAST_CONTEXT = 2048
# Ollama cuts a prompt to its context or to half of it, give or take a few tokens.
_CUT_SIZES = frozenset(2**power + more for power in range(11, 19) for more in (-1, 0, 2))


def check_prompt_was_read(call: ModelCall, counted: int, url: str, fingerprint: str) -> None:
    """Raise `Failure` if the server's count of the prompt's tokens shows that it left some out."""
    is_ollama = fingerprint == "fp_ollama" or bool(_OLLAMAS_ADDRESS.search(url))
    if not counted or not (is_ollama or counted in _CUT_SIZES):
        return
    texts = [text_of(message.get("content")) for message in call.messages]
    texts += [made["function"]["arguments"] for message in call.messages for made in message.get("tool_calls") or ()]
    texts += [tool["function"].get("description") or "" for tool in call.tools]
    least = sum(1 for text in texts for _ in _AT_LEAST_A_TOKEN.finditer(text))
    likely = max(least, (sum(map(len, texts)) + len(str(call.tools))) // CHARS_PER_TOKEN)
    if least > max(counted, _LEAST_CONTEXT) or (is_ollama and counted in _CUT_SIZES and likely > counted * 1.1):
        raise Failure(
            f"the server read only {counted:,} of the prompt's roughly {likely:,} tokens, and dropped the rest; "
            "if it is Ollama, start it with a larger OLLAMA_CONTEXT_LENGTH",
            reason="too_long",
        )
