"""Save a prediction on the grid of the file that its sample came from."""

import os
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch

from shardloader.datasets.snapshot import Shards
from shardloader.datasets.view import snapshot_of
from shardloader.extras import require
from shardloader.schema import SOURCE_AFFINE, SOURCE_SHAPE, Array, Field, exact_cast

_NOISE = 1e-6  # In voxels: far above the rounding of the affines' arithmetic.


def save_nifti(
    prediction: torch.Tensor | Array, dataset: Any, key: str, path: str | os.PathLike[str]
) -> None:
    """Write `prediction` for sample `key`, undoing the conversion's reorienting and resampling.

    Args:
        prediction: (X, Y, Z) or (C, X, Y, Z) on the stored grid. Integers are taken as labels and
            never blended; floats are interpolated linearly. What was cropped away becomes 0.
        dataset: The ShardDataset that holds the sample, or patches or a Subset of it.
        key: The sample's key.
        path: Ends in .nii or .nii.gz. Missing folders are made.
    """
    snapshot = snapshot_of(dataset)
    if snapshot is None:
        raise TypeError(f"dataset is a {type(dataset).__name__}. Give the ShardDataset.")
    if not str(path).endswith((".nii", ".nii.gz")):
        raise ValueError(f"{path} must end in .nii or .nii.gz.")
    stored, original = _grids(snapshot.shards, key)
    channels = _as_channels(prediction)
    if channels.shape[1:] != stored[1]:
        raise ValueError(
            f"The prediction for {key!r} has the shape {tuple(prediction.shape)}, but the stored "
            f"volume has the extent {stored[1]}. Cut a batch's padding off, by its image_shape."
        )
    for affine, _ in (stored, original):
        if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine) < 4:
            raise ValueError(
                f"The affine of {key!r} is singular, so it places nothing: {affine.tolist()}. "
                "Repair the source's header, and convert again."
            )
    to_stored = np.linalg.solve(stored[0], original[0])
    volumes = [_resample(channel, to_stored, original[1]) for channel in channels]
    data = volumes[0] if len(volumes) == 1 else np.stack(volumes, axis=-1)
    image = nibabel.nifti1.Nifti1Image(data, original[0])
    image.header.set_xyzt_units("mm")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(path)


_Grid = tuple[Array, tuple[int, ...]]


def _grids(shards: Shards, key: str) -> tuple[_Grid, _Grid]:
    """Affine and extent, as stored and as in the source file."""
    reader = shards.reader
    volumes = [name for name, field in reader.fields.items() if _is_placed_volume(field)]
    if not volumes:
        raise ValueError(f"{shards.path} has no volumes with an affine, so no grid to save on.")
    if key not in shards.rows_by_key:
        raise KeyError(f"This part of {shards.path} has no sample with the key {key!r}.")
    if len(shards.rows_by_key) < len(reader):
        raise ValueError(f"{shards.path} repeats some keys. Make them unique, or open one split.")

    home, row = reader.home(shards.rows_by_key[key])  # Of several folders, one may lack a grid.

    def value(name: str) -> Array:
        return np.asarray(home.value(name, row))

    stored = value("affine"), value(volumes[0]).shape[-3:]
    if SOURCE_AFFINE not in home.fields:
        return stored, stored
    return stored, (value(SOURCE_AFFINE), tuple(value(SOURCE_SHAPE).tolist()))


def _is_placed_volume(field: Field) -> bool:
    return field.has_affine and len(field.shape) >= 3


def _as_channels(prediction: torch.Tensor | Array) -> Array:
    """In a type that viewers open: they know neither int64, bool nor half precision."""
    if isinstance(prediction, torch.Tensor):
        narrow = prediction.is_floating_point() and prediction.element_size() < 4
        prediction = (prediction.float() if narrow else prediction).numpy(force=True)
    array = prediction if prediction.ndim != 3 else prediction[np.newaxis]
    if array.dtype.kind in "fc":
        return exact_cast(array, np.promote_types(array.dtype, np.float32))
    for dtype in (np.uint8, np.int16):
        if np.iinfo(dtype).min <= array.min() and array.max() <= np.iinfo(dtype).max:
            return exact_cast(array, dtype)
    return exact_cast(array, np.int32)


def _resample(volume: Array, to_stored: Array, extent: tuple[int, ...]) -> Array:
    """`to_stored` takes a voxel index of the result to one of `volume`."""
    to_stored = np.where(np.abs(to_stored) < 1e-9, 0, to_stored)
    indices = np.indices(extent, sparse=True)
    picks, inside = [], np.ones((), bool)
    for (*steps, start), length in zip(to_stored[:3], volume.shape, strict=True):
        # Leaving out the zero steps keeps these one-dimensional, unless the grid was rotated.
        at = start + sum(step * index for step, index in zip(steps, indices, strict=True) if step)
        nearest = np.floor(at + 0.5 + _NOISE).astype(np.intp)
        # Respacing rounds the length, which may leave out up to half a voxel. That is no crop.
        uncropped = at.max() + np.abs(steps).sum() / 2 < length - 1e-4
        inside = inside & (nearest >= 0) & ((nearest < length) | uncropped)
        picks.append(nearest.clip(0, length - 1))
    if volume.dtype.kind in "fc" and np.abs(to_stored - to_stored.round()).max() > _NOISE:
        transform = require("scipy.ndimage", "resample").affine_transform
        values = transform(volume, to_stored, output_shape=extent, order=1, mode="nearest")
    else:
        values = volume[tuple(picks)]
    return np.asarray(np.where(inside, values, volume.dtype.type(0)))
