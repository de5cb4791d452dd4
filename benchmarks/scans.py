"""Generated scans of BraTS's size, with masks, in the Medical Segmentation Decathlon's layout."""

from functools import partial

import nibabel
import numpy as np

from shardloader import convert

EXTENT = (240, 240, 155)


def extent_at(bench):
    return tuple(map(bench.side, EXTENT))


def _axes(extent):
    return np.ogrid[tuple(slice(-1, 1, size * 1j) for size in extent)]


def head(extent, seed):
    """An int16 ellipsoid of noisy tissue on an empty background, like a skull-stripped scan."""
    x, y, z = _axes(extent)
    tissue = 600 + 250 * np.sin(9 * x) * np.cos(7 * y) * np.sin(8 * z)
    noisy = tissue + np.random.default_rng(seed).normal(0, 25, extent)
    is_inside = x**2 + y**2 + z**2 < 0.55
    mask = np.roll(is_inside, extent[0] // 3, 0) & is_inside
    return np.where(is_inside, noisy, 0).astype(np.int16), mask.astype(np.uint8)


def tumour(extent, seed, channels):
    """A noisy float32 head, with three nested classes."""
    radius = sum(axis**2 for axis in _axes(extent))
    mask = sum(radius < limit for limit in (0.02, 0.05, 0.1)).astype(np.uint8)
    noise = np.random.default_rng(seed).standard_normal((*extent, channels), np.float32)
    return np.squeeze(noise * (radius < 0.6)[..., None] + mask[..., None]), mask


def labelled_by_parity(extent, seed):
    """An int16 head in which a voxel's value modulo 2 is its label, to check patches by."""
    radius = sum(axis**2 for axis in _axes(extent))
    mask = (radius < 0.1 + seed % 5 / 50).astype(np.uint8)
    noise = np.random.default_rng(seed).integers(200, 260, extent, np.int16)
    return (radius < 0.6) * noise * 2 + mask, mask


def write(root, make, count, extent, suffix=".nii.gz"):
    """`make(extent, seed)` gives an image and its mask."""
    for index in range(count):
        for folder, array in zip(("imagesTr", "labelsTr"), make(extent, index), strict=True):
            path = root / folder / f"{index}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            if suffix == ".npy":
                np.save(path, array[np.newaxis])
            else:
                nibabel.Nifti1Image(array, np.eye(4)).to_filename(path)


def generated(bench, name, make, count, suffix=".nii.gz"):
    sizes = {"count": bench.count(count, least=2), "extent": extent_at(bench)}
    return bench.generated(name, partial(write, make=make, suffix=suffix, **sizes))


def converted(bench, source, **options):
    name = "-".join([source.name, *map(str, options.values())])
    return bench.generated(f"{name}.shards", partial(convert, source, **options))


def pairs(root):
    images = sorted((root / "imagesTr").iterdir())
    return [{"image": path, "mask": root / "labelsTr" / path.name} for path in images]
