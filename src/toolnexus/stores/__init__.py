"""Where runs are kept, so that they outlive their process."""

import importlib
from typing import TYPE_CHECKING, Any

from .._base._errors import RunLocked, StoreError
from ._protocol import Journal, Store

if TYPE_CHECKING:
    from ._open import open_store
    from ._postgres import PostgresStore
    from ._sqlite import SqliteStore
    from ._views import OpenRequest, RunInfo, RunView, Span, StoredHandle

__all__ = [
    "Journal",
    "OpenRequest",
    "PostgresStore",
    "RunInfo",
    "RunLocked",
    "RunView",
    "Span",
    "SqliteStore",
    "Store",
    "StoreError",
    "StoredHandle",
    "open_store",
]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        """The runtime imports this package, and a run with no store must not pay for the stores."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = {"open_store": "._open", "PostgresStore": "._postgres", "SqliteStore": "._sqlite"}.get(name, "._views")
        return getattr(importlib.import_module(module, __name__), name)
