"""Tools and their sources."""

from typing import TYPE_CHECKING

from .._util._lazy import lazy_names
from ._tool import Tool

if TYPE_CHECKING:
    from ._a2a import a2a_tool
    from ._builtins import builtin_tools
    from ._builtins._secret_files import holds_secrets
    from ._compactor import compactor
    from ._define import define_tool
    from ._http import http_tool
    from ._toolkit import Toolkit, create_toolkit, open_toolkit
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "._a2a": "a2a_tool",
            "._builtins": "builtin_tools",
            "._builtins._secret_files": "holds_secrets",
            "._compactor": "compactor",
            "._define": "define_tool",
            "._http": "http_tool",
            "._toolkit": "Toolkit create_toolkit open_toolkit",
        },
    )

__all__ = [
    "Tool",
    "Toolkit",
    "a2a_tool",
    "builtin_tools",
    "compactor",
    "create_toolkit",
    "define_tool",
    "holds_secrets",
    "http_tool",
    "open_toolkit",
]
