"""The grid that a dataset's patches, slices and augmentation work on, and how far it reaches."""

import warnings
from collections.abc import Iterable, Iterator

import numpy as np
from torch.utils.data import get_worker_info

from shardloader.datasets.snapshot import Shards
from shardloader.roles.grid import Grid
from shardloader.roles.guess import regridded, same_in_most
from shardloader.schema import Array, Field, public
from shardloader.shards.samples import Samples, Shape
from shardloader.shards.settling import SAMPLES_COMPARED

_ROWS_AT_ONCE = 4096


def grid_of(shards: Shards, chosen: Iterable[str]) -> Grid:
    """That of the chosen fields. It also lists the stored fields on it that were not chosen."""
    grid = Grid.of(shards.reader.fields, list(chosen))
    if grid is None:
        raise ValueError(f"{shards.path} has no image, mask or target to cut or move.")
    return grid


def with_rank(shards: Shards, chosen: Iterable[str], rank: int) -> tuple[dict[str, Field], Grid]:
    """The stored fields and the chosen ones' grid, if the user says that it has `rank` axes."""
    fields, grid = public(shards.reader.fields), grid_of(shards, chosen)
    if rank != grid.rank:
        samples = shards.reader.select(np.arange(min(len(shards.reader), SAMPLES_COMPARED)))
        columns = {name: samples.shapes(name) for name, field in fields.items() if field.shape}
        shapes = [{name: columns[name][row] for name in columns} for row in range(len(samples))]
        fields = regridded(fields, grid, rank, same_in_most(shapes))
    return fields, Grid.of(fields, [grid.main]) or grid


def warn(doubts: Iterable[str]) -> None:
    if get_worker_info() is None:  # A worker's parent has said it already.
        for doubt in doubts:
            warnings.warn(doubt, stacklevel=2)


def extents_of(samples: Samples, grid: Grid) -> Array:
    """One row for each sample. Raises ValueError unless its fields on the grid agree on it."""
    shapes = {name: samples.shapes(name) for name in sorted(grid.voxels)}
    rows = list(zip(*shapes.values(), strict=True))
    extents = {
        row: _common_extent(dict(zip(shapes, row, strict=True)), grid.rank)
        for row in dict.fromkeys(rows)
    }
    return np.array([extents[row] for row in rows], np.int64).reshape(-1, grid.rank)


def extents_of_rows(shards: Shards, rows: Array, grid: Grid) -> Array:
    """Like `extents_of`, for any number of stored samples."""
    field = shards.reader.fields[grid.main]
    if not field.varies or not len(rows):
        extent = np.array(field.max_shape[-grid.rank :], np.int64)
        return np.broadcast_to(extent, (len(rows), grid.rank))
    return np.concatenate([extents_of(samples, grid) for samples in in_parts(shards, rows)])


def in_parts(shards: Shards, rows: Array) -> Iterator[Samples]:
    """Any number of stored samples, located some at a time."""
    return map(shards.reader.select, np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE)))


def affines_of(samples: Samples, grid: Grid) -> Array | None:
    return samples.gather("affine") if grid.has_affine else None


def moved_affines(affines: Array, origins: Array) -> Array:
    """The affines of boxes that start at `origins`, from those of their volumes."""
    moved, rank = affines.copy(), origins.shape[-1]
    moved[:, :3, 3] += (affines[:, :3, :rank] @ origins[..., np.newaxis])[..., 0]
    return moved


def _common_extent(shapes: dict[str, Shape], rank: int) -> Shape:
    extent, *others = {shape[-rank:] for shape in shapes.values()}
    if others or len(extent) != rank:
        raise ValueError(
            f"One box with {rank} axes cannot be cut from the shapes {shapes}. Bring these fields "
            'onto one grid when converting, or give the odd one the role "other" in roles=.'
        )
    return extent
