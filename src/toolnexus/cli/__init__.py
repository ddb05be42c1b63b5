"""The `toolnexus` command. It uses the public API only, so it also shows how to build on that."""

from ._main import main

__all__ = ["main"]
