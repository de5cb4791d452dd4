"""The file formats a shard can have. Imported on demand, since loading needs neither."""

from importlib import import_module
from pathlib import Path
from types import ModuleType

from shardloader.shards.manifest import SUFFIXES


def container_module(path: Path) -> ModuleType:
    """The module with this file's `Container` and `read_layout`."""
    names = {suffix: name for name, suffix in SUFFIXES.items()}
    return import_module(f"shardloader.shards.{names[path.suffix]}")
