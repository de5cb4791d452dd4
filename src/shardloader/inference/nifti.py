"""Save a prediction on the grid of the file that its sample came from."""

import os
import warnings
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch

from shardloader.datasets.tensors import plain_tensor
from shardloader.datasets.view import snapshot_of
from shardloader.extras import require
from shardloader.inference.classes import SourceClasses, classes_of
from shardloader.inference.placing import Placing, nearest, positions
from shardloader.schema import Array, exact_cast
from shardloader.shards.samples import whole

_SAME_PLACE_VOXELS = 0.1


def save_nifti(
    prediction: torch.Tensor | Array,
    dataset: Any,
    key: str,
    path: str | os.PathLike[str],
    *,
    argmax: bool = False,
) -> None:
    """Write `prediction` for sample `key`, undoing the conversion's reorienting and resampling.

    Args:
        prediction: (X, Y, Z) or (C, X, Y, Z) on the dataset's grid. Integers are taken as labels
            and never blended; floats are interpolated linearly. What was cropped away becomes 0.
        dataset: The ShardDataset that holds the sample, or patches or a Subset of it. Patches
            with a `spacing` have a grid of their own.
        key: The sample's key.
        path: Ends in .nii or .nii.gz. Missing folders are made.
        argmax: Interpolate the scores (C, X, Y, Z), and then write the number of each voxel's best
            channel. After resampling, that is more accurate than saving `scores.argmax(0)`.
    """
    snapshot = snapshot_of(dataset)
    if snapshot is None:
        raise TypeError(f"dataset is a {type(dataset).__name__}. Give the ShardDataset.")
    if not str(path).endswith((".nii", ".nii.gz")):
        raise ValueError(f"{path} must end in .nii or .nii.gz.")
    placing = Placing(snapshot, key)
    channels = prediction if prediction.ndim != 3 else prediction[np.newaxis]
    if tuple(channels.shape[1:]) != placing.predicted.extent:
        raise ValueError(
            f"The prediction for {key!r} has the shape {tuple(prediction.shape)}, but the "
            f"dataset's volume has the extent {placing.predicted.extent}. Cut a batch's padding "
            "off, by its image_shape. If the patches have a spacing, give them as the dataset."
        )
    if argmax:
        scores = _as_scores(channels)
        classes = SourceClasses(placing, len(scores))
        classes.add(scores, classes_of(scores), (0, 0, 0))
        data = classes.finished()
    else:
        volumes = [_resample(channel, placing) for channel in _viewable(channels)]
        data = volumes[0] if len(volumes) == 1 else np.stack(volumes, axis=-1)
    write_nifti(data, placing, path)


def write_nifti(data: Array, placing: Placing, path: str | os.PathLike[str]) -> None:
    """Write what is already on the source's grid."""
    affine, extent = placing.source
    unsheared = _unsheared(affine)
    image = nibabel.nifti1.Nifti1Image(data, affine)
    # With these codes ITK takes the sform, which is more precise, unless that is sheared.
    image.header.set_sform(affine, "scanner")
    image.header.set_qform(unsheared, "scanner")
    image.header.set_xyzt_units("mm")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(path)
    drift = np.linalg.solve(affine, unsheared - affine)[:3, :3]
    if (voxels := (np.abs(drift) @ np.subtract(extent, 1)).max()) > _SAME_PLACE_VOXELS:
        warnings.warn(
            f"{path} lies on a sheared grid, as from a tilted gantry. Its sform is exact, but ITK "
            f"knows no shear and reads the qform, which is up to {voxels:.2g} voxels off. If it "
            "misses the scan there, call prediction.CopyInformation(scan): their voxels match.",
            RuntimeWarning,
            stacklevel=3,
        )


def _unsheared(affine: Array) -> Array:
    """The same first slice and voxel size, stacked at right angles, as ITK reads tilted DICOM."""
    directions, triangle = np.linalg.qr(affine[:3, :3])
    steps = np.sign(np.diag(triangle)) * np.linalg.norm(affine[:3, :3], axis=0)
    unsheared = affine.astype(np.float64)
    unsheared[:3, :3] = directions * steps
    return unsheared


def _as_scores(prediction: torch.Tensor | Array) -> torch.Tensor:
    scores = plain_tensor(prediction)
    if not scores.is_floating_point():
        raise TypeError(
            f"argmax=True needs floating-point scores, but the prediction is {scores.dtype}. "
            "Give the scores, or leave argmax out to save labels."
        )
    return scores


def _viewable(array: torch.Tensor | Array) -> Array:
    """In a type that viewers open: they know neither int64, bool nor half precision."""
    if isinstance(array, torch.Tensor):
        narrow = array.is_floating_point() and array.element_size() < 4
        array = (array.float() if narrow else array).numpy(force=True)
    if array.dtype.kind in "fc":
        return exact_cast(array, np.promote_types(array.dtype, np.float32))
    for dtype in (np.uint8, np.int16):
        if np.iinfo(dtype).min <= array.min() and array.max() <= np.iinfo(dtype).max:
            return exact_cast(array, dtype)
    return exact_cast(array, np.int32)


def _resample(volume: Array, placing: Placing) -> Array:
    matrix, extent = placing.to_predicted, placing.source.extent
    if volume.dtype.kind in "fc" and placing.interpolates:
        transform = require("scipy.ndimage", "resample").affine_transform
        values = transform(volume, matrix, output_shape=extent, order=1, mode="nearest")
    else:
        axes = zip(positions(matrix, whole(extent)), volume.shape, strict=True)
        values = volume[tuple(nearest(at).clip(0, length - 1) for at, length in axes)]
    return placing.without_cropped(values)
