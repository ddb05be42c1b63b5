"""Models: how to reach one, a pure codec for each wire format, and one HTTP layer under them all."""

from typing import TYPE_CHECKING

from .._util._lazy import lazy_names
from ._llm import LLM
from ._resolve import Connections

if TYPE_CHECKING:
    from ._price_of import price_of
else:
    __getattr__, __dir__ = lazy_names(__name__, {"._price_of": "price_of"})

__all__ = ["LLM", "Connections", "price_of"]
