"""Shard folders and datasets that many tests need."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from shardloader.cohort.cells import cells_in, table_of
from shardloader.conversion.preprocess.finishing import Finisher, with_indexes
from shardloader.conversion.preprocess.judge import Judge
from shardloader.roles.guess import Hints, settled
from shardloader.shards.manifest import SUFFIXES, Manifest
from shardloader.shards.settling import StoredExtents
from shardloader.shards.table import STORED_ROW, write_table
from shardloader.shards.writer import ShardWriter, merged_fields
from shardloader.storage.locations import as_store


def write_shards(
    folder, samples, container="arrow", per_shard=16, classes=(), codec=None, roles=None
):
    """What converting a list of samples, or a dict of lists by split, gives. But shards are of an
    exact size and have plain names, and labels stay in them too.
    """
    hints, rows = Hints(roles or {}), []
    finisher, splits = Finisher(Judge(hints)), _by_split(samples)
    for split, members in splits.items():
        finished = [finisher.finish(sample, None, None).sample for sample in members]
        splits[split] = [with_indexes(sample, finished[0]) for sample in finished]
        rows += [cells_in({**sample, "split": split}) for sample in members]
    fields, shards = _write(folder, splits, container, per_shard, codec)
    table = table_of(rows) if any(rows) else pa.table({STORED_ROW: range(len(rows))})
    in_table = [n for n in ("key", "label") if n in table.column_names and not fields[n].shape]
    entry, _ = write_table(Path(folder), table, in_table, classes)
    shards = [replace(shard, split=None) for shard in shards]
    return save(folder, Manifest(container, fields, shards, list(classes), table=entry), hints)


def write_format_1(folder, samples, container="arrow", per_shard=16, classes=(), codec=None):
    fields, shards = _write(folder, _by_split(samples), container, per_shard, codec)
    Manifest(container, fields, shards, list(classes), version=1).save(Path(folder))
    return Path(folder)


def save(folder, manifest, hints=None):
    """With its fields settled."""
    extents = StoredExtents(as_store(Path(folder)), manifest)
    replace(manifest, fields=settled(manifest.fields, hints or Hints(), extents)).save(Path(folder))
    return Path(folder)


def _by_split(samples):
    return dict(samples) if isinstance(samples, dict) else {None: samples}


def _write(folder, splits, container, per_shard, codec):
    folder = Path(folder)
    folder.mkdir(parents=True)
    written = []
    for split, members in splits.items():
        for first in range(0, len(members), per_shard):
            path = folder / f"{len(written):05}{SUFFIXES[container]}"
            with ShardWriter(path, split=split, codec=codec) as writer:
                for sample in members[first : first + per_shard]:
                    writer.add(sample)
                written.append(writer.finish())
    fields = merged_fields([one.fields for one in written])
    return fields, [_stored_as(fields, folder, one).shard for one in written]


def _stored_as(fields, folder, written):
    wanted = {name: fields[name] for name in written.fields}
    if all(field.stored_like(wanted[name]) for name, field in written.fields.items()):
        return written
    with ShardWriter(folder / written.shard.file, wanted, written.shard.split) as writer:
        for sample in map(deepcopy, written.samples(folder)):  # Windows replaces no mapped file.
            writer.add(sample)
        return writer.finish()


class Numbered:
    """Every value of sample i is i, so a wrong or overwritten batch shows."""

    def __init__(self, length=40, width=20_000):
        self.length, self.width = length, width

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        index = range(self.length)[index]
        image = np.full(self.width, index, np.float32)
        return {"key": f"case{index}", "image": image, "label": index}


def numbered_shards(folder, length=40, width=20_000, **options):
    return write_shards(folder, list(Numbered(length, width)), **options)


def checked_labels(batches):
    """The labels of batches of Numbered samples, after checking every value in them."""
    labels = []
    for batch in batches:
        assert torch.equal(
            batch["image"], batch["label"][:, None].expand_as(batch["image"]).float()
        )
        assert batch["key"] == [f"case{label}" for label in batch["label"].tolist()]
        labels += batch["label"].tolist()
    return labels


def assert_same(ours, theirs):
    """Equal values in equal structures of equal types."""
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.shape, ours.layout) == (theirs.dtype, theirs.shape, theirs.layout)
        assert torch.equal(ours.to_dense(), theirs.to_dense())
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(theirs, Mapping):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif hasattr(theirs, "__dict__"):
        assert_same(vars(ours), vars(theirs))
    else:
        assert ours == theirs
