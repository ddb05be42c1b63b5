"""Tools and their sources."""

from ._builtins import builtin_tools
from ._compactor import compactor
from ._define import define_tool
from ._http import http_tool
from ._tool import Tool
from ._toolkit import Toolkit, create_toolkit, open_toolkit

__all__ = [
    "Tool",
    "Toolkit",
    "builtin_tools",
    "compactor",
    "create_toolkit",
    "define_tool",
    "http_tool",
    "open_toolkit",
]
