"""`toolnexus demo`: a team, the tools with which it reads a folder, and rules that stand in for a model."""

from ._command import demo

__all__ = ["demo"]
