"""Optional dependencies, and how to get them."""

from importlib import import_module
from types import ModuleType

from shardloader.errors import SourceError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise SourceError naming the command that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise SourceError(
            f"{module.partition('.')[0]} is needed but cannot be imported ({error}). "
            f'In a clone of shardloader, run: pip install ".[{extra}]"'
        ) from None
