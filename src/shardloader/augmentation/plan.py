"""What a batch's draws make of a recipe. Each step draws for all samples in one call."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardloader.augmentation.draws import Streams, key_of, mixed
from shardloader.augmentation.geometry import Frames, Numbers, SpatialParams
from shardloader.augmentation.layout import Layout, Voxels
from shardloader.augmentation.step import Channels, ColourStep, IntensityParams, IntensityStep
from shardloader.augmentation.steps.resized_crop import ResizedCrop
from shardloader.augmentation.tensors import upload
from shardloader.schema import Array

Changes = list[tuple[IntensityStep, IntensityParams]]


class _Drawn(NamedTuple):
    """One step for one field. Both arrays start with the axes (sample, group of channels)."""

    step: IntensityStep
    chosen: Array
    values: Array


class AugmentPlan:
    """The spatial steps are drawn at once, and a field's intensity steps when it is asked for."""

    def __init__(self, layout: Layout, draws: Array, frames: Frames) -> None:
        self._recipe, self._frames = layout.recipe, frames
        streams, self._taken = layout.recipe.drawn(draws)
        self._keys, self._is_used = streams.sample_keys, list(map(any, self._taken.tolist()))
        self._drawn: dict[tuple[str, int], list[_Drawn]] = {}
        spatial = layout.recipe.spatial
        self.spatial = SpatialParams(frames, any(isinstance(s, ResizedCrop) for s in spatial))
        for n, step in enumerate(spatial):
            if self._is_used[n]:
                step.apply(self.spatial, step.draw(streams.of_step(n), frames), self._taken[n])

    def changes(self, voxels: Voxels, groups: int, rows: slice) -> Changes:
        """The intensity steps that these samples get, each with `groups` volumes of the field."""
        if not voxels.is_adjusted:
            return []
        if (voxels.name, groups) not in self._drawn:
            self._drawn[voxels.name, groups] = list(self._draw(voxels, groups))
        changes = []
        for step, chosen, values in self._drawn[voxels.name, groups]:
            samples, channels = chosen[rows].nonzero()
            if len(samples):
                places, owners = samples * chosen.shape[1] + channels, samples + rows.start
                drawn = np.ascontiguousarray(values[owners, channels])
                params = IntensityParams(drawn, places, owners, self._frames)
                changes.append((step, params))
        return changes

    def _draw(self, voxels: Voxels, groups: int) -> Iterator[_Drawn]:
        """A step is taken for the sample, and then chosen and drawn for each group of channels."""
        steps = enumerate(self._recipe.intensity, len(self._recipe.spatial))
        used = {n: step for n, step in steps if self._is_used[n]}
        if not used:
            return
        sample_keys = self._keys.take(list(used), 0)
        field_keys = mixed(sample_keys ^ key_of(voxels.name))
        keys = mixed(field_keys[..., np.newaxis] ^ np.arange(groups, dtype=np.uint64))
        count, shape = 1 + max(step.numbers for step in used.values()), keys.shape[1:]
        streams = Streams.of(keys.reshape(len(used), -1), count, sample_keys.repeat(groups, 1))
        channels = Channels(voxels.rank, voxels.full_scale)
        for k, (n, step) in enumerate(used.items()):
            chosen = streams.shares[k, :, 0].reshape(shape) < step.channel_chance
            chosen &= self._taken[n, :, np.newaxis]
            values = step.draw(streams.of_step(k), channels)
            values = values.reshape(shape + values.shape[1:])
            if not isinstance(step, ColourStep):
                yield _Drawn(step, chosen, values)
            elif not voxels.is_grey:
                yield _Drawn(step, chosen[:, :1], values[:, :1])


def change_in_torch(volumes: Tensor, changes: Changes) -> None:
    """Change float32 (M, D, H, W) in place."""
    for step, params in changes:
        places = upload(params.places, volumes.device, torch.int64)
        seen = _seen_by(step, volumes)
        seen[places] = step.in_torch(seen[places], params)


def change_with_kernels(volumes: Array, changes: Changes) -> None:
    """The same, in contiguous memory."""
    for step, params in changes:
        step.with_kernels(_seen_by(step, volumes), params)


def _seen_by(step: IntensityStep, volumes: Numbers) -> Numbers:
    return volumes.reshape(-1, 3, *volumes.shape[2:]) if isinstance(step, ColourStep) else volumes
