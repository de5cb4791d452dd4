"""The file formats a shard can have. Imported on demand, since loading needs neither."""

from collections.abc import Collection, Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType

from shardloader.schema import Field
from shardloader.shards.columns import CHECKSUM, Extents, checksum_name, with_checksums
from shardloader.shards.manifest import SUFFIXES


def container_module(path: Path) -> ModuleType:
    """The module with this file's `Container` and `read_layout`."""
    names = {suffix: name for name, suffix in SUFFIXES.items()}
    return import_module(f"shardloader.shards.{names[path.suffix]}")


def layout_of(
    container: ModuleType,
    path: Path,
    fields: Mapping[str, Field],
    checked: Collection[str],
    validate: bool = False,
) -> Extents:
    """As the manifest has it. The fields `checked` have checksums."""
    blocks, extents = container.read_layout(
        path, with_checksums(fields, checked), validate=validate
    )
    for name in checked:
        extents[name][CHECKSUM] = extents.pop(checksum_name(name))["values"]
    return blocks, extents
