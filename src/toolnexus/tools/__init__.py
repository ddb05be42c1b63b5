"""Tools and their sources."""

from ._define import define_tool
from ._tool import Tool
from ._toolkit import Toolkit, create_toolkit

__all__ = ["Tool", "Toolkit", "create_toolkit", "define_tool"]
