"""Stores: the databases in which runs are saved, so that they outlive their process."""

from typing import TYPE_CHECKING

from .._util._lazy import lazy_names
from .._values._errors import RunLocked, StoreError
from ._protocol import Journal, Store

if TYPE_CHECKING:
    from ._open import open_store
    from ._postgres import PostgresStore
    from ._scheduled import Scheduled
    from ._sqlite import SqliteStore
    from ._submitted import Submitted, SubmittedPage
    from ._timeline import Span, StoredCall, StoredStep
    from ._views import OpenRequest, RunInfo, RunView, Spend, StoredHandle
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "._open": "open_store",
            "._postgres": "PostgresStore",
            "._scheduled": "Scheduled",
            "._sqlite": "SqliteStore",
            "._submitted": "Submitted SubmittedPage",
            "._timeline": "Span StoredCall StoredStep",
            "._views": "OpenRequest RunInfo RunView Spend StoredHandle",
        },
    )

__all__ = [
    "Journal",
    "OpenRequest",
    "PostgresStore",
    "RunInfo",
    "RunLocked",
    "RunView",
    "Scheduled",
    "Span",
    "Spend",
    "SqliteStore",
    "Store",
    "StoreError",
    "StoredCall",
    "StoredHandle",
    "StoredStep",
    "Submitted",
    "SubmittedPage",
    "open_store",
]
