"""as_monai=True: images and masks as MONAI's MetaTensors, which carry their own affine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from shardloader.datasets.fields import Sample


@dataclass(frozen=True)
class MetaTensors:
    """`names` are the fields on the image's grid, with the main one first."""

    names: tuple[str, ...]
    has_channel_axis: bool
    shows_affine: bool  # It is read in any case, but the user's `fields` may leave it out.

    def __post_init__(self) -> None:
        _monai_data()

    def wrap(self, sample: Sample) -> Sample:
        """A sample as MONAI's LoadImaged would give it."""
        wrapped = dict(sample)
        for name in self.names:
            if name in sample:
                meta = self._meta(sample, name)
                wrapped[name] = _monai_data().MetaTensor(sample[name], meta=meta)
        return wrapped

    def with_current_affine(self, sample: Mapping[str, Any]) -> Sample:
        """MONAI's transforms update each tensor's affine, and know nothing of the field."""
        for name in self.names:
            if "affine" in sample and isinstance(sample.get(name), _monai_data().MetaTensor):
                return {**sample, "affine": _four_by_four(sample[name].affine)}
        return dict(sample)

    def finish(self, sample: Mapping[str, Any]) -> Sample:
        finished = self.with_current_affine(sample)
        if not self.shows_affine:
            finished.pop("affine", None)
        return finished

    def collate(self, samples: Sequence[Any], stack: Callable[[Sequence[Any]], Any]) -> Any:
        """What MONAI's list_data_collate gives, with the voxels stacked by `stack`."""
        if isinstance(samples[0], list):  # Such as RandCropByPosNegLabeld's several crops.
            samples = [crop for crops in samples for crop in crops]
        batch = stack(samples)
        if isinstance(samples[0], Mapping):
            columns = {name: [sample[name] for sample in samples] for name in samples[0]}
            return {**batch, **{n: _with_meta(batch[n], column) for n, column in columns.items()}}
        if type(samples[0]) is tuple:
            return tuple(map(_with_meta, batch, zip(*samples, strict=True)))
        return batch

    def _meta(self, sample: Sample, name: str) -> dict[str, Any]:
        shape = sample[name].shape
        meta = {
            "original_channel_dim": 0 if self.has_channel_axis else float("nan"),
            "spatial_shape": torch.tensor(shape[1:] if self.has_channel_axis else shape).numpy(),
        }
        if "affine" in sample:
            affine = sample["affine"].double()
            meta.update(affine=affine.clone(), original_affine=affine.numpy().copy())
        if "key" in sample:
            meta["filename_or_obj"] = sample["key"]
        return meta


def _with_meta(stacked: Any, column: Sequence[Any]) -> Any:
    data = _monai_data()
    if not all(isinstance(value, data.MetaTensor) for value in column):
        return stacked
    # MONAI collates the metadata of empty stand-ins, so that the voxels are copied only once.
    empty = torch.empty([0] * column[0].ndim)
    stand_ins = [data.MetaTensor(empty).copy_meta_from(value, copy_attr=False) for value in column]
    collated = data.utils.collate_meta_tensor(stand_ins)
    return data.MetaTensor(stacked).copy_meta_from(collated, copy_attr=False)


def _four_by_four(affine: torch.Tensor) -> torch.Tensor:
    """MONAI may shrink a picture's affine to 3 x 3."""
    matrix: torch.Tensor = _monai_data().utils.to_affine_nd(3, affine)
    return matrix.clone()


def _monai_data() -> ModuleType:
    try:
        import monai.data
    except ImportError as error:
        raise ImportError(f"as_monai=True needs MONAI ({error}). Run: pip install monai") from None
    return monai.data
