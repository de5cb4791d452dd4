"""Our batches and those of the real nnU-Net's loaders cannot be told apart."""

import random
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.training.dataloading import data_loader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerNoMirroring import (
    nnUNetTrainerNoMirroring,
)

from benchmarks.nnunet_data import case, configuration, trainer_for, write
from shardloader import for_nnunet
from shardloader.frameworks.nnunet import loaders

EXTENTS = [(13, 22, 17), (20, 26, 19), (9, 15, 24), (14, 12, 12)]  # Some are smaller than a patch.
PATCHES = 2000  # For training, and half as many for validation.


class ByChanceAndShallow(nnUNetTrainerNoMirroring):
    def _set_batch_size_and_oversample(self):
        super()._set_batch_size_and_oversample()
        self.probabilistic_oversampling, self.enable_deep_supervision = True, False


CASES = {
    "3d": (configuration((12, 16, 12)), {}, nnUNetTrainerNoMirroring),
    "2d": (configuration((16, 16), 3), {}, nnUNetTrainer),
    "dummy 2D": (configuration((4, 16, 16)), {}, nnUNetTrainer),
    "regions, ignore label and mask for norm": (
        configuration((12, 12, 16), use_mask_for_norm=[True]),
        {"regions": True, "ignore": True},
        nnUNetTrainer,
    ),
    "ignore label, by chance, npz": (
        configuration((8, 8, 8)),
        {"ignore": True, "ending": "npz"},
        ByChanceAndShallow,
    ),
    "cascade": (configuration((12, 12, 12), previous_stage="3d_lowres"), {}, nnUNetTrainer),
}


def predict_previous_stage(trainer, extents=EXTENTS):
    folder = Path(trainer.folder_with_segs_from_previous_stage)
    folder.mkdir(parents=True, exist_ok=True)
    for number, extent in enumerate(extents):
        seg = case(extent, number + 10)[1][0].clip(0).astype(np.uint8)
        nnUNetDatasetBlosc2.save_seg(seg, str(folder / f"case{number}"))


def form(batch):
    targets = batch["target"] if isinstance(batch["target"], list) else [batch["target"]]
    tensors = [(one.shape, one.dtype, one.is_contiguous()) for one in (batch["data"], *targets)]
    return list(batch), type(batch["target"]), type(batch["keys"]), len(batch["keys"]), tensors


def measures(batch):
    """By name, a number for each patch. Label 0 is padding, or outside the nonzero mask."""
    data, target = batch["data"].numpy(), batch["target"]
    target = (target[0] if isinstance(target, list) else target).numpy()
    channels = (
        target if target.dtype == bool else np.concatenate([target == n for n in range(5)], 1)
    )
    space = tuple(range(1, data.ndim - 1))
    found = {f"is case {n}": batch["keys"] == f"case{n}" for n in range(4)}
    for number in range(data.shape[1]):
        values = data[:, number]
        found[f"mean {number}"], found[f"spread {number}"] = values.mean(space), values.std(space)
        found[f"zeros {number}"] = (values == 0).mean(space)
    for number in range(channels.shape[1]):
        voxels = channels[:, number]
        found[f"share {number}"], found[f"has {number}"] = voxels.mean(space), voxels.any(space)
        for axis in space:
            profile = voxels.mean(tuple(other for other in space if other != axis))
            places = np.linspace(-1, 1, profile.shape[1])
            found[f"position {number}, {axis}"] = profile @ places
            found[f"outwards {number}, {axis}"] = profile @ places**2
    return found


def differences(stock, ours):
    """The measures whose means differ, for some place in the batch, beyond what chance explains."""
    stock, ours = ([measures(batch) for batch in batches] for batches in (stock, ours))
    found = {}
    for name in stock[0]:
        a, b = (np.array([one[name] for one in side], float) for side in (stock, ours))
        error = np.sqrt((a.var(0) + b.var(0)) / len(a))
        if (abs(a.mean(0) - b.mean(0)) > 4 * error + 1e-6).any():
            found[name] = a.mean(0).round(3).tolist(), b.mean(0).round(3).tolist()
    return found


def take(loader, trainer, patches):
    return [next(loader) for _ in range(patches // trainer.batch_size)]


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    monkeypatch.setattr(loaders.secrets, "randbits", lambda _: 0)
    # It searches for thread pools before each batch, which would be most of this test's time.
    monkeypatch.setattr(data_loader, "threadpool_limits", lambda **_: nullcontext())
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", CASES)
def test_shapes_types_foreground_classes_positions_and_padding(tmp_path, name):
    plan, options, kind = CASES[name]
    write(tmp_path, {"main": plan, "3d_lowres": plan}, EXTENTS, **options)
    trainer = trainer_for(tmp_path, "main", kind)
    if trainer.is_cascaded:
        predict_previous_stage(trainer)
    pairs = zip(
        trainer.get_dataloaders(), for_nnunet(trainer), (PATCHES, PATCHES // 2), strict=True
    )
    for *both, count in pairs:
        stock, ours = (take(loader, trainer, count) for loader in both)
        assert form(ours[0]) == form(stock[0])
        assert not differences(stock, ours)


def test_the_comparison_notices_another_share_of_foreground(tmp_path):
    write(tmp_path, {"main": configuration((8, 8, 8))}, EXTENTS)
    trainer = trainer_for(tmp_path, "main")
    stock = take(trainer.get_dataloaders()[1], trainer, 1000)
    trainer.probabilistic_oversampling = True
    assert differences(stock, take(for_nnunet(trainer)[1], trainer, 1000))


@pytest.mark.parametrize("shape", [(8, 12, 16), (6, 10, 14), (12, 9)])
def test_smaller_targets_are_nnunets_to_the_voxel(shape):
    from batchgeneratorsv2.transforms.utils import deep_supervision_downsampling as theirs

    from shardloader.frameworks.nnunet.batches import Targets

    seg = np.random.randint(0, 99, (1, 1, *shape), np.int16)
    scales = [[1] * len(shape), [1, *[0.5] * (len(shape) - 1)], [0.25] * len(shape)]
    _, ours = Targets([], [], [], None, scales)(seg.astype(np.float32), seg)
    stock = theirs.DownsampleSegForDSTransform(scales)(segmentation=torch.from_numpy(seg[0]))
    assert all(torch.equal(a[0], b) for a, b in zip(ours, stock["segmentation"], strict=True))
