"""Models: how to reach one, a pure codec for each wire format, and one HTTP layer under them all."""

from ._llm import LLM

__all__ = ["LLM"]
