"""LLM agents as actors on trio. The agents themselves are in `toolnexus.agents`."""

from ._base._context import ToolContext
from ._base._errors import ConfigError, ProviderError, ToolnexusError, UnknownRequest
from ._base._results import Answer, Request, ToolResult, pending
from ._client import Client, RunResult, create_client, create_in_process_client
from .models import LLM
from .tools import Tool, Toolkit, builtin_tools, compactor, create_toolkit, define_tool, http_tool, open_toolkit

__all__ = [
    "LLM",
    "Answer",
    "Client",
    "ConfigError",
    "ProviderError",
    "Request",
    "RunResult",
    "Tool",
    "ToolContext",
    "ToolResult",
    "Toolkit",
    "ToolnexusError",
    "UnknownRequest",
    "builtin_tools",
    "compactor",
    "create_client",
    "create_in_process_client",
    "create_toolkit",
    "define_tool",
    "http_tool",
    "open_toolkit",
    "pending",
]
