"""Small samples, and both ways to augment them with chosen draws."""

import numpy as np
import pytest
import torch

from shardloader.augmentation import batch_fields
from shardloader.augmentation.batches import augment_fields
from shardloader.augmentation.geometry import Frames
from shardloader.augmentation.plan import AugmentPlan
from shardloader.datasets.augmented import Augmenter
from shardloader.datasets.cuts import Cut, HeldSamples
from shardloader.datasets.fields import FieldReader
from shardloader.datasets.padding import Padding
from shardloader.loading.device.backend import pinning_device
from shardloader.roles.grid import Grid
from shardloader.roles.guess import Hints, settled
from shardloader.schema import Field

ON_A_GPU = pytest.param(pinning_device(), id="gpu", marks=pytest.mark.gpu)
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


def fitted(augment, sample, roles=None):
    fields = {name: Field.of(value) for name, value in sample.items()}
    fields = settled(fields, Hints(roles or {}, "files"))
    return Augmenter(augment, fields, Grid.of(fields), fields)


def plan_for(augment, sample, draws):
    """What these draws would do to copies of a sample, for a look at the drawn values."""
    layout = fitted(augment, sample).layout
    extents = np.array([(1, *sample["image"].shape[1:])[-3:]] * len(draws))
    frames = Frames(layout.space, extents, extents, 0, extents, extents, None)
    return AugmentPlan(layout, np.array(draws, np.uint64), frames)


def drawn(augment, sample, draws):
    """By intensity step, its values for the channels of `image` that it is chosen for."""
    image, plan = fitted(augment, sample).layout.voxels["image"], plan_for(augment, sample, draws)
    changes = plan.changes(image, len(sample["image"]), slice(0, len(draws)))
    return {step.name: params.values for step, params in changes}


def read(augment, sample, draw, pad=0, roles=None):
    """As `augment=` does it, with Numba or without."""
    augmenter = fitted(augment, sample, roles)
    plain = Cut(HeldSamples([sample]), Padding({"image": pad, "mask": pad}))
    affines = sample["affine"][None] if "affine" in sample else None
    cut = augmenter.cut(plain, np.array([draw], np.uint64), affines)
    (result,) = FieldReader(augmenter.fields).samples(cut, {})
    return {name: value.numpy() for name, value in result.items()}


def stacked(samples, device="cpu"):
    arrays = {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


def as_batch(augment, batch, draws, pad=0, roles=None):
    fit = batch_fields.fitted(augment.recipe, batch, roles or {}, None)
    return augment_fields(fit, batch, np.array(draws, np.uint64), pad)


def on_device(augment, sample, draw, pad=0, roles=None, device="cpu"):
    batch = as_batch(augment, stacked([sample], device), [draw], pad, roles)
    return {name: value[0].cpu().numpy() for name, value in batch.items()}
