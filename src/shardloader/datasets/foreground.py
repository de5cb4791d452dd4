"""The labelled voxels that foreground patches are centred on."""

import logging
from collections.abc import Mapping

from torch.utils.data import get_worker_info

from shardloader.roles.grid import Grid
from shardloader.roles.labelled import foreground_index
from shardloader.roles.names import MASK
from shardloader.schema import Array, Field, foreground_key
from shardloader.shards.samples import Samples, whole

_log = logging.getLogger("shardloader")


def mask_to_follow(fields: Mapping[str, Field], grid: Grid, around: str | None, path: str) -> str:
    """`around`, or else the mask called `mask`, or else the only one."""
    masks = [name for name in grid.voxels if fields[name].role == "mask"]
    name = around or (masks[0] if len(masks) == 1 else MASK)
    if name not in masks:
        if not masks:
            raise ValueError(
                f"foreground needs a field 'mask' of class numbers on the grid of {grid.main!r}, "
                f"but this part of {path} has none. Convert with masks, name one with "
                'roles={NAME: "mask"}, or leave it at 0.'
            )
        subject = f"around is {around!r}" if around else "foreground needs one mask"
        raise ValueError(f"{subject}, but the masks are {masks}. Pass around={masks[0]!r}.")
    if not is_indexed(fields, name) and get_worker_info() is None:
        _log.warning(
            "%s has no list of the labelled voxels of %r, so each foreground patch reads all of "
            "that mask, which is slow. Converting again makes one. The source may be this "
            "ShardDataset.",
            path,
            name,
        )
    return name


def is_indexed(fields: Mapping[str, Field], mask: str) -> bool:
    return fields[mask].is_indexed and foreground_key(mask) in fields


def labelled_voxels(samples: Samples, fields: Mapping[str, Field], mask: str, row: int) -> Array:
    """Rows of (class, flat index), with those of each class together."""
    name = foreground_key(mask) if is_indexed(fields, mask) else mask
    box = whole(samples.shapes(name)[row])
    samples.expect(name, {row: box})
    values, ignore = samples.read_box(name, row, box), fields[mask].ignore
    if name == mask:
        return foreground_index(values, fields[mask])
    return values if ignore is None else values[values[:, 0] != ignore]  # Older lists have it.
