"""Small samples, and both ways to augment them with chosen draws."""

import numpy as np
import torch

from shardloader.augmentation.batches import augment_fields
from shardloader.augmentation.reading import StoredArray, Variation
from shardloader.datasets.cuts import HeldSamples
from shardloader.shards.samples import whole

SLOPES = np.array([1.0, -2.0, 0.5])


def oblique(spacing):
    """An affine with this spacing whose axes are not the world's."""
    turn = np.linalg.qr(np.array([[3.0, 1, 0], [-1, 4, 1], [0.5, -1, 5]]))[0]
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = turn * spacing, (5, -7, 11)
    return affine


def world(affine, shape):
    """The position of every voxel, as (3, *shape)."""
    affine, voxels = np.asarray(affine), np.indices(shape)
    offset = affine[:3, 3].reshape(3, *[1] * len(shape))
    return np.tensordot(affine[:3, : len(shape)], voxels, 1) + offset


def ramp(affine, shape):
    return np.tensordot(SLOPES, world(affine, shape), 1)


def source_voxels(affine, shape, stored_affine):
    """Where each voxel of an output lies among the stored ones."""
    return world(np.linalg.inv(stored_affine) @ np.asarray(affine), shape)


def scan(shape=(14, 12, 10), spacing=(1, 1.5, 2), channels=2, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "image": (rng.random((channels, *shape)) * 100).astype(dtype),
        "mask": rng.choice(np.array([0, 3, 7], np.uint8), (1, *shape)),
        "affine": oblique(spacing),
    }


def read(augment, sample, draw, pad=0):
    """By the CPU back end that is in use."""
    extent = sample["mask"].shape[1:]
    variation = Variation(augment.steps, draw, whole(extent), extent, sample["affine"])
    result = {"affine": variation.map.moved(sample["affine"])}
    is_picture = len(extent) == 2 and sample["image"].dtype == np.uint8
    image = ("picture", np.uint8) if is_picture else ("image", np.float32)
    for name, (treatment, dtype) in {
        "image": image,
        "mask": ("mask", sample["mask"].dtype),
    }.items():
        stored = StoredArray(HeldSamples([sample]), name, 0, sample[name].shape, treatment)
        result[name] = np.full((len(sample[name]), *variation.map.size), 99, dtype)
        variation.write(stored, variation.box(stored), pad, result[name])
    return result


def stacked(samples, device="cpu"):
    arrays = {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


def on_device(augment, sample, draw, pad=0, device="cpu"):
    batch = augment_fields(augment.steps, stacked([sample], device), [draw], pad)
    return {name: value[0].cpu().numpy() for name, value in batch.items()}
