"""LLM agents as actors on trio. The agents themselves are in `toolnexus.agents`."""

from typing import TYPE_CHECKING

from ._util._lazy import lazy_names
from ._values._errors import ConfigError, ProviderError, ToolnexusError, UnknownRequest
from ._values._media import Document, Image
from ._values._results import Answer, Request, ToolResult, pending
from ._values._tool_context import ToolContext
from .models import LLM
from .tools import Tool

if TYPE_CHECKING:
    from ._client import Client, RunResult, create_client, create_in_process_client
    from .tools import (
        Toolkit,
        a2a_tool,
        builtin_tools,
        compactor,
        create_toolkit,
        define_tool,
        holds_secrets,
        http_tool,
        open_toolkit,
    )
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "._client": "Client RunResult create_client create_in_process_client",
            ".tools": (
                "Toolkit a2a_tool builtin_tools compactor create_toolkit define_tool holds_secrets http_tool "
                "open_toolkit"
            ),
        },
    )

__all__ = [
    "LLM",
    "Answer",
    "Client",
    "ConfigError",
    "Document",
    "Image",
    "ProviderError",
    "Request",
    "RunResult",
    "Tool",
    "ToolContext",
    "ToolResult",
    "Toolkit",
    "ToolnexusError",
    "UnknownRequest",
    "a2a_tool",
    "builtin_tools",
    "compactor",
    "create_client",
    "create_in_process_client",
    "create_toolkit",
    "define_tool",
    "holds_secrets",
    "http_tool",
    "open_toolkit",
    "pending",
]
