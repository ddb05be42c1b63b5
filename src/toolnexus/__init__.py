"""LLM agents as actors on trio. The agents themselves are in `toolnexus.agents`."""

from ._base._context import ToolContext
from ._base._errors import ConfigError, ProviderError, ToolnexusError, UnknownRequest
from ._base._results import Answer, Request, ToolResult, pending
from .tools import Tool, Toolkit, create_toolkit, define_tool

__all__ = [
    "Answer",
    "ConfigError",
    "ProviderError",
    "Request",
    "Tool",
    "ToolContext",
    "ToolResult",
    "Toolkit",
    "ToolnexusError",
    "UnknownRequest",
    "create_toolkit",
    "define_tool",
    "pending",
]
