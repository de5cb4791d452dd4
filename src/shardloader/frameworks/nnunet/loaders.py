"""Ask a trainer how it samples and augments, and make loaders that do the same."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardloader import __version__
from shardloader.augmentation.augment import Augment
from shardloader.datasets.shard_dataset import ShardDataset
from shardloader.datasets.snapshot import Snapshot
from shardloader.datasets.view import SubsetSnapshot
from shardloader.errors import SourceError
from shardloader.frameworks.nnunet import checks
from shardloader.frameworks.nnunet.batches import Batches, Targets, TrainerPatches
from shardloader.frameworks.nnunet.cases import DATA, SEG, Cases
from shardloader.frameworks.nnunet.shards import CaseShards, Storage
from shardloader.loading.loader import ShardLoader
from shardloader.loading.order.ranks import cores_per_rank, find_rank
from shardloader.sizes import format_size

_CASCADE_TRANSFORMS = (
    "ApplyRandomBinaryOperatorTransform",
    "RemoveRandomConnectedComponentFromOneHotEncodingTransform",
)


class EndlessLoader(Iterator[dict[str, Any]]):
    """What nnU-Net calls `next` on. It fetches a first batch at once, so that faults show early."""

    def __init__(
        self, batches: Batches, workers: int, device: torch.device, shards: CaseShards
    ) -> None:
        self._shards = shards  # So that they are not deleted.
        self.loader = ShardLoader(
            batches,
            batch_size=None,
            num_workers=workers,
            pin_memory=device.type == "cuda" and torch.cuda.is_available(),
            seed=secrets.randbits(53),  # Like nnU-Net's, it differs by rank and after --c.
            distributed=False,
        )
        self._batches = iter(self.loader)
        next(self)

    def __next__(self) -> dict[str, Any]:
        batch: dict[str, Any] = next(self._batches)
        return batch

    def close(self) -> None:
        self.loader.close()


def loaders_for(trainer: Any, storage: Storage) -> tuple[EndlessLoader, EndlessLoader]:
    checks.require_checked_version()
    checks.require_unedited()
    checks.require_nnunets_own(trainer, ("get_training_transforms", "get_validation_transforms"))
    from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA

    workers = min(get_allowed_n_proc_DA(), cores_per_rank(find_rank(None, None)[1]))
    datasets = trainer.get_tr_and_val_datasets()
    checks.require_plain_cases(trainer, datasets)
    cases = Cases(datasets[0], trainer.label_manager)
    shards = CaseShards(cases, storage, max(workers, 1), trainer.print_to_log_file)
    volumes = [_volumes(shards.folder, dataset.identifiers) for dataset in datasets]
    batches = _training_batches(trainer, volumes[0])
    training = EndlessLoader(batches, workers, trainer.device, shards)
    batches = _validation_batches(trainer, volumes[1])
    validation = EndlessLoader(batches, math.ceil(workers / 2), trainer.device, shards)
    _close_when_training_ends(trainer, training, validation)
    trainer.print_to_log_file(
        f"shardloader {__version__} feeds this training from {shards.folder} "
        f"({format_size(shards.nbytes)}). Workers: {workers}."
    )
    return training, validation


def _volumes(folder: Path, keys: list[str]) -> Snapshot:
    """A key that a split names twice is drawn twice as often, as by nnU-Net."""
    cases = ShardDataset(
        folder, fields=["key", DATA, SEG], dtype={SEG: torch.int16}, pad={SEG: -1}
    ).snapshot()
    rows = cases.shards.rows_by_key
    if missing := [key for key in keys if key not in rows]:
        raise SourceError(
            f"The split names {len(missing)} cases that are not there, such as {missing[0]}. "
            "Correct splits_final.json, run nnUNetv2_preprocess, or in a cascade train all folds "
            "of the previous stage."
        )
    return SubsetSnapshot(cases, len(cases), [[rows[key] for key in keys]])


def _training_batches(trainer: Any, volumes: Snapshot) -> Batches:
    plan = trainer.configuration_manager
    settings = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    rotation, dummy_2d, first_cut, mirror_axes = settings
    is_2d = len(plan.patch_size) == 2
    augment = Augment.nnunet(
        rotate=min(math.degrees(checks.largest_angle(trainer, rotation)), 180),
        flip=[axis + is_2d for axis in mirror_axes or ()] or None,
    )
    patches = TrainerPatches(
        volumes,
        _in_3d(plan.patch_size),
        _in_3d(first_cut),
        trainer.oversample_foreground_percent,
        augment,
        in_plane=is_2d or dummy_2d,
    )
    masked = [channel for channel, used in enumerate(plan.use_mask_for_norm or ()) if used]
    return _batches(trainer, patches, masked, _cascade_transforms(trainer))


def _validation_batches(trainer: Any, volumes: Snapshot) -> Batches:
    size = _in_3d(trainer.configuration_manager.patch_size)
    patches = TrainerPatches(volumes, size, size, trainer.oversample_foreground_percent, None)
    return _batches(trainer, patches, [], [])


def _batches(
    trainer: Any, patches: TrainerPatches, masked: list[int], spoil_previous: list[Any]
) -> Batches:
    labels, regions = trainer.label_manager, None
    if labels.has_regions:
        ignored = [labels.ignore_label] if labels.has_ignore_label else []
        regions = [np.ravel(one).tolist() for one in (*labels.foreground_regions, *ignored)]
    previous = list(labels.foreground_labels) if trainer.is_cascaded else []
    scales = trainer._get_deep_supervision_scales()
    return Batches(
        patches,
        trainer.batch_size,
        by_chance=trainer.probabilistic_oversampling,
        is_2d=len(trainer.configuration_manager.patch_size) == 2,
        targets=Targets(masked, previous, spoil_previous, regions, scales),
    )


def _cascade_transforms(trainer: Any) -> list[Any]:
    if not trainer.is_cascaded:
        return []
    size, labels = trainer.configuration_manager.patch_size, trainer.label_manager.foreground_labels
    composed = trainer.get_training_transforms(
        size, (0, 0), None, None, False, is_cascaded=True, foreground_labels=labels
    )
    wrapped = {type(getattr(one, "transform", None)).__name__: one for one in composed.transforms}
    return [wrapped[name] for name in _CASCADE_TRANSFORMS]


def _in_3d(size: Any) -> tuple[int, ...]:
    return (1, *map(int, size))[-3:]


def _close_when_training_ends(trainer: Any, *loaders: EndlessLoader) -> None:
    """nnU-Net closes only loaders of its own types."""
    on_train_end = trainer.on_train_end

    def close_too() -> None:
        try:
            on_train_end()
        finally:
            for loader in loaders:
                loader.close()

    trainer.on_train_end = close_too
