"""Alula: an LLM server built around EAGLE tree speculation.

The public surface is the command line, the HTTP routes, the stored head format and the names in
`__all__`. Every module in this package is internal and may change between releases.
"""

from typing import TYPE_CHECKING

from srt.errors import LaunchError

if TYPE_CHECKING:
    from srt.entrypoints.engine import Engine

__version__ = "0.1.0"
__all__ = ["Engine", "LaunchError", "__version__"]


def __getattr__(name: str) -> "type[Engine]":
    """Every process imports this package, so the Engine's libraries load only on demand."""
    if name != "Engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from srt.entrypoints.engine import Engine

    return Engine
