"""A runtime as the host opens it: for a block, with verbs, or for a single run.

Defining an agent needs none of this, nor trio, so `Agent` uses the names here, which are imported on first use.
"""

from typing import TYPE_CHECKING

from .._util._lazy import lazy_names

if TYPE_CHECKING:
    from .._runtime._calling import Stream, open_stream
    from .._runtime._handle import Handle
    from ._single_run import run_once
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {".._runtime._calling": "Stream open_stream", ".._runtime._handle": "Handle", "._single_run": "run_once"},
    )

__all__ = ["Handle", "Stream", "open_stream", "run_once"]
