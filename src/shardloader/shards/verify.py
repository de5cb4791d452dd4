"""The full check of a shard, which reads every byte. Opening checks only sizes and bounds."""

from pathlib import Path

import numpy as np

from shardloader.errors import DamagedSample, FormatError
from shardloader.shards.columns import CHECKSUM
from shardloader.shards.containers import container_module, layout_of
from shardloader.shards.files import file_checksums
from shardloader.shards.manifest import Manifest, Shard
from shardloader.shards.reader import ShardReader
from shardloader.shards.samples import whole

_SAMPLES_AT_ONCE = 4096


def verify_shard(folder: Path, manifest: Manifest, shard: Shard) -> None:
    """Raises FormatError unless the file is intact and the manifest describes it truly."""
    path = folder / shard.file
    reader = ShardReader(folder, manifest, [shard])
    found, page_checksums = file_checksums(path)
    if found != shard.checksum:
        mismatch = f"{path} has the checksum {found}; the manifest says {shard.checksum}."
        try:
            _read_samples(reader)
        except DamagedSample as error:  # Compressed samples have checksums of their own.
            raise FormatError(f"{mismatch} {error}") from None
        raise FormatError(f"{mismatch} Copy or convert it again.")
    if shard.page_checksums not in (None, page_checksums):
        raise FormatError(
            f"{path} is intact, but its pages do not have the manifest's checksums. "
            "Copy the manifest again."
        )
    checked = [name for name, columns in shard.extents.items() if CHECKSUM in columns]
    try:
        layout = layout_of(container_module(path), path, reader.fields, checked, validate=True)
    except (KeyError, OSError, ValueError) as error:
        raise FormatError(f"{path} is not as expected: {error}. Convert it again.") from None
    if layout != (shard.blocks, shard.extents):
        raise FormatError(
            f"{path} is intact, but its columns are not where the manifest says. "
            "Copy the manifest again."
        )
    _read_samples(reader)


def _read_samples(reader: ShardReader) -> None:
    for first in range(0, len(reader), _SAMPLES_AT_ONCE):
        selection = reader.select(np.arange(first, min(first + _SAMPLES_AT_ONCE, len(reader))))
        for name, field in reader.fields.items():
            if field.is_text:
                selection.texts(name)
            elif field.is_encoded:
                for row, shape in enumerate(selection.shapes(name)):
                    selection.read_box(name, row, whole(shape))
            else:
                selection.check(name)
                selection.shapes(name)
