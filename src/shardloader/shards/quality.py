"""The gravest faults of a sample, found quickly enough to check each one while converting.

Conversion keeps these figures in the table, so its summary can count faults without reading voxels.
`shardloader report` looks much closer.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import xxhash

from shardloader.roles.labelled import classes_in
from shardloader.roles.names import MASK
from shardloader.schema import INTERNAL_PREFIX, Array, Field

# int64: a hash of the sample's images. Null if it has none, or they are constant.
DIGEST = INTERNAL_PREFIX + "digest"
# int64: bit i is set if the sample has FLAGGED[i]. Folders store these, so only ever append.
FLAGS = INTERNAL_PREFIX + "flags"

CONSTANT = "constant image"
NOT_FINITE = "NaN or infinity"
EMPTY_MASK = "empty mask"
DUPLICATE = "duplicate"
DUPLICATE_ACROSS_SPLITS = "duplicate across splits"
FLAGGED = (CONSTANT, NOT_FINITE, EMPTY_MASK)


def images_and_masks(fields: Mapping[str, Field]) -> tuple[list[str], list[str]]:
    """Those with two or more spatial axes, each with the main one first."""
    names = [name for name, field in fields.items() if field.rank > 1]
    names.sort(key=lambda name: (fields[name].grid, not fields[name].is_main, name != MASK))
    images, masks = ([n for n in names if fields[n].role == role] for role in ("image", "mask"))
    return images, masks


def quick_figures(sample: Mapping[str, object], fields: Mapping[str, Field]) -> dict[str, int]:
    """A finished sample's cells for the columns FLAGS and DIGEST. A cell that is absent is null."""
    arrays = {
        n: value for n, value in sample.items() if isinstance(value, np.ndarray) and value.size
    }
    images, masks = images_and_masks({name: fields[name] for name in fields if name in arrays})
    targets = [name for name in arrays if name in fields and fields[name].role == "target"]
    if not images and not masks:
        return {}
    constant = any(is_constant(arrays[name]) for name in images)
    found = {
        CONSTANT: constant,
        NOT_FINITE: not all(is_finite(arrays[name]) for name in images + targets),
        EMPTY_MASK: bool(masks) and not any(classes_in(arrays[n], fields[n]).any() for n in masks),
    }
    figures = {FLAGS: sum(found[fault] << bit for bit, fault in enumerate(FLAGGED))}
    if images and not constant:
        figures[DIGEST] = digest_of([arrays[name] for name in images])
    return figures


def count_findings(table: pa.Table) -> dict[str, int]:
    """How many samples have each fault, going by the table's figures. Empty if none has any."""
    counts = {}
    if FLAGS in table.column_names:
        flags = table[FLAGS].drop_null().to_numpy()
        counts = {fault: int((flags >> bit & 1).sum()) for bit, fault in enumerate(FLAGGED)}
    if DIGEST in table.column_names:
        hashed = table.filter(table[DIGEST].is_valid())
        _, groups, sizes = np.unique(
            hashed[DIGEST].to_numpy(), return_inverse=True, return_counts=True
        )
        leaks = np.zeros(len(sizes), bool)
        if "split" in table.column_names:
            names = hashed["split"].cast(pa.large_string()).fill_null("").combine_chunks()
            splits = names.dictionary_encode().indices.to_numpy()
            one_split_of_group = np.empty(len(sizes), splits.dtype)
            one_split_of_group[groups] = splits
            leaks[groups[splits != one_split_of_group[groups]]] = True
        counts[DUPLICATE_ACROSS_SPLITS] = int(sizes[leaks].sum())
        counts[DUPLICATE] = int(sizes[~leaks & (sizes > 1)].sum())
    return {fault: count for fault, count in counts.items() if count}


def is_constant(array: Array) -> bool:
    first = array.item(0)
    if array.item(array.size // 2) != first or array.item(array.size // 3) != first:
        return False
    # A glance at a few voxels clears nearly every image that has a plain background.
    glance = array.flat[:: array.size // 61 + 1]
    return bool((glance == first).all() and (array == first).all())


def is_finite(array: Array) -> bool:
    return array.dtype.kind not in "fc" or bool(np.isfinite(array).all())


def digest_of(arrays: list[Array]) -> int:
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return int.from_bytes(digest.digest(), "big", signed=True)
