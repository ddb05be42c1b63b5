"""Handles, actors, the supervisor, delegation, fan-out and events.

Defining an agent needs none of this, nor trio, so `Agent` uses the names here, which are imported on first use.
"""

from typing import TYPE_CHECKING

from .._base._lazy import lazy_names

if TYPE_CHECKING:
    from ._calling import Stream, open_stream
    from ._handle import Handle
    from ._one_shot import run_once
else:
    __getattr__, __dir__ = lazy_names(
        __name__, {"._calling": "Stream open_stream", "._handle": "Handle", "._one_shot": "run_once"}
    )

__all__ = ["Handle", "Stream", "open_stream", "run_once"]
