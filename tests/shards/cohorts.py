"""Small folders with exact control of the table."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardloader.shards.manifest import Manifest
from shardloader.shards.table import STORED_ROW, write_table
from tests.builders import save, write_shards


def with_table(folder, columns, fields=(), classes=()):
    """Give a folder a new table, as an update does. Its files stay, for the caller to remove."""
    manifest = Manifest.load(folder)
    entry, types = write_table(folder, pa.table(columns), fields, classes)
    fields = {**manifest.fields, **types}
    return save(folder, replace(manifest, fields=fields, classes=list(classes), table=entry))


def visits(count=12):
    """Two visits for each subject. The last four have no label, and the order is not the stored."""
    numbers = [5 * row % count for row in range(count)]
    return {
        "key": [f"case{number}" for number in numbers],
        "subject": [f"sub{row // 2}" for row in range(count)],
        "split": ["train"] * (count - 4) + ["test"] * 4,
        "fold": [row // 2 % 2 for row in range(count - 4)] + [None] * 4,
        "label": ["AD" if row % 4 == 0 else "CN" for row in range(count - 4)] + [None] * 4,
        "site": ["abc"[row % 3] for row in range(count)],
        "age": [60.5 + number for number in numbers],
        STORED_ROW: numbers,
    }


def cohort(
    folder, columns=None, classes=("AD", "CN"), shape=(1, 4, 4, 4), dtype="int16", **options
):
    """Every voxel of `caseN` is N."""
    columns = columns or visits()
    samples = [
        {"key": f"case{number}", "image": np.full(shape, number, dtype), "affine": np.eye(4)}
        for number in range(len(columns["key"]))
    ]
    write_shards(folder, samples, **{"per_shard": 3, **options})
    fields = [name for name in ("key", "label", "site", "age") if name in columns]
    return with_table(folder, columns, fields, classes)


def edit_manifest(folder, change):
    document = json.loads((folder / "manifest.json").read_text())
    document.pop("checksum", None)
    change(document)
    (folder / "manifest.json").write_text(json.dumps(document))
