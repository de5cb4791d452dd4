"""Which fields of a dataset lie on the image's grid, and how far that grid reaches."""

import operator
from collections.abc import Mapping, Sequence

import numpy as np

from shardloader.datasets.snapshot import Shards
from shardloader.mask_names import is_mask
from shardloader.schema import Array, Field, public
from shardloader.shards.samples import Samples, Shape

_ROWS_AT_ONCE = 4096
_SAMPLES_PROBED = 16


def main_field(shards: Shards) -> str:
    """The array whose grid counts: the image, else the mask, else the largest."""
    arrays = _arrays(shards)
    if not arrays:
        raise ValueError(f"{shards.path} has no array field to cut patches from.")
    return max(arrays, key=lambda name: (name == "image", name == "mask", arrays[name].max_nbytes))


def spatial_ranks(shards: Shards) -> list[int]:
    """How many spatial axes the main field may have, the likeliest count first."""
    axes = len(shards.reader.fields[main_field(shards)].shape)
    if shards.has_channel_axis and axes >= 3:
        return [axes - 1]
    # A bare array may or may not have a channel axis.
    return [axes, axes - 1] if axes <= 3 else [axes - 1, axes]


def spatial_fields(shards: Shards, rank: int) -> frozenset[str]:
    """The fields whose last `rank` axes are those of the main field.

    Conversion records images and masks. Any other array counts if it has the main field's extent
    in half of the first samples: the manifest's shapes cannot tell, since they span all splits.
    """
    arrays = _arrays(shards)
    known = {name for name, field in arrays.items() if field.role in ("image", "mask")}
    known |= arrays.keys() & {"mask", main_field(shards)}
    if known == arrays.keys():
        return frozenset(known)
    count = min(len(shards.reader), _SAMPLES_PROBED)
    samples = shards.reader.select(np.arange(count))
    extents = {name: [shape[-rank:] for shape in samples.shapes(name)] for name in arrays}
    grids = extents[main_field(shards)]
    alike = {name for name in arrays if 2 * sum(map(operator.eq, extents[name], grids)) >= count}
    return frozenset(known | alike)


def is_image(name: str, field: Field) -> bool:
    """Whether a field on the grid holds intensities. Where no role is recorded, the name tells."""
    if field.role in ("image", "mask"):
        return field.role == "image" and field.dtype != "bool"
    return field.dtype != "bool" and not is_mask(name)


def extents_of(samples: Samples, names: frozenset[str], rank: int) -> Array:
    """One row for each sample. Raises ValueError unless its fields `names` share that extent."""
    shapes = {name: samples.shapes(name) for name in sorted(names)}
    extents = [_common_extent(shapes, row, rank) for row in range(len(samples))]
    return np.array(extents, np.int64).reshape(-1, rank)


def extents_of_rows(shards: Shards, rows: Array, names: frozenset[str], rank: int) -> Array:
    """Like `extents_of`, for any number of stored samples."""
    field = shards.reader.fields[main_field(shards)]
    if not field.varies or not len(rows):
        return np.broadcast_to(np.array(field.max_shape[-rank:], np.int64), (len(rows), rank))
    parts = np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
    return np.concatenate([extents_of(shards.reader.select(part), names, rank) for part in parts])


def moved_affines(affines: Array, origins: Array) -> Array:
    """The affines of boxes that start at `origins`, from those of their volumes."""
    moved, rank = affines.copy(), origins.shape[-1]
    moved[:, :3, 3] += (affines[:, :3, :rank] @ origins[..., np.newaxis])[..., 0]
    return moved


def _arrays(shards: Shards) -> dict[str, Field]:
    fields = public(shards.reader.fields)
    return {name: field for name, field in fields.items() if name != "affine" and field.shape}


def _common_extent(shapes: Mapping[str, Sequence[Shape]], row: int, rank: int) -> Shape:
    extent, *others = {column[row][-rank:] for column in shapes.values()}
    if others or len(extent) != rank:
        found = {name: column[row] for name, column in shapes.items()}
        raise ValueError(
            f"One box with {rank} axes cannot be cut from the shapes {found}. "
            "Bring these fields onto one grid when converting."
        )
    return extent
