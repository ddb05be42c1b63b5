"""Tools and their sources."""

from ._tool import Tool

__all__ = ["Tool"]
