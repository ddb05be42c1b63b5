"""LLM agents as actors on trio. The agents themselves are in `toolnexus.agents`."""

from ._base._context import ToolContext
from ._base._errors import ConfigError, ProviderError, ToolnexusError, UnknownRequest
from ._base._results import Answer, Request, ToolResult, pending
from .tools import Tool, Toolkit, builtin_tools, compactor, create_toolkit, define_tool, http_tool, open_toolkit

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
    "builtin_tools",
    "compactor",
    "create_toolkit",
    "define_tool",
    "http_tool",
    "open_toolkit",
    "pending",
]
