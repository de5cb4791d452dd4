"""Where random patches lie: by class, around points, and as in nnU-Net."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

import shardloader
from shardloader import Augment, RandomPatches, ShardDataset, ShardLoader
from tests.builders import assert_same, write_shards

EXTENT = (9, 20, 30)


def case(extent=EXTENT):
    """Each voxel of the image holds its own flat index, plus 1."""
    image = np.arange(1, 1 + np.prod(extent), dtype=np.float32).reshape(1, *extent)
    mask = np.zeros((1, *extent), np.uint8)
    mask[0, 4, 10, -1], mask[0, 4, 0, 0], mask[0, 4, 5, 5] = 1, 2, 3
    points = np.array([[2.4, 3.6, 20], [-5, 0, 0], [np.nan] * 3, [6, 15, 8]], np.float32)
    return {"key": "a", "image": image, "mask": mask, "nodules": points}


@pytest.fixture(scope="module", params=[None, "zstd"])
def volumes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("placing") / "s"
    write_shards(folder, [case()], roles={"nodules": "points"}, codec=request.param)
    return ShardDataset(folder)


def batches(patches, size, **options):
    return list(ShardLoader(patches, size, seed=0, **{"num_workers": 0, **options}))


@pytest.mark.parametrize("sampling", ["inside", "nnunet"])
def test_each_class_gets_its_share(volumes, sampling):
    patches = RandomPatches(volumes, 1, 2000, {1: 0.1, 3: 0.4}, sampling=sampling)
    counts = Counter(batches(patches, 2000)[0]["mask"].flatten().tolist())
    assert (counts[1], counts[3]) == pytest.approx((200, 800), abs=60) and counts[2] < 5


def test_shares_may_be_changed_in_place_and_an_absent_class_is_warned_of(volumes, caplog):
    patches = RandomPatches(volumes, 1, 20, {2: 1})
    assert {patch["mask"].item() for patch in patches} == {2} and not caplog.text
    patches.foreground.update({2: 0, 7: 1})
    assert {patch["mask"].item() for patch in patches} == {0}
    assert "classes [7]" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"foreground": {1: 0.7, 2: 0.7}}, "add up to 1"),
        ({"foreground": {1: -0.1, 2: 0.5}}, "add up to 1"),
        ({"foreground": float("nan")}, "from 0 to 1"),
        ({"foreground": {0: 0.5}}, "no class of 'mask'"),
        ({"foreground": {"liver": 0.5}}, "no class of 'mask'"),
        ({"foreground": {1: 0.5}, "around": "nodules"}, "have no classes"),
        ({"foreground": 1, "around": "image"}, r"the points \['nodules'\]"),
        ({"sampling": "nnU-Net"}, "Give 'inside' or 'nnunet'"),
    ],
)
def test_what_cannot_be_meant_is_refused(volumes, options, message):
    with pytest.raises(ValueError, match=message):
        RandomPatches(volumes, 4, **options)


def test_patches_are_centred_on_the_points_that_lie_inside(volumes):
    (batch,) = batches(RandomPatches(volumes, 3, 40, 1, around="nodules"), 40)
    assert set(map(tuple, (batch["origin"] + 1).tolist())) == {(2, 4, 20), (6, 15, 8)}


def test_a_turned_patch_still_holds_its_point(volumes):
    augment = Augment(rotate=90, scale=(1, 3))
    (batch,) = batches(RandomPatches(volumes, 3, 40, 1, around="nodules", augment=augment), 40)
    assert ((batch["nodules"] - 1).abs() < 3).all(2).any(1).all()


@pytest.mark.parametrize(("size", "forced"), [(1, 0), (2, 1), (3, 1), (12, 4)])
def test_nnunet_forces_the_last_patches_of_each_batch(volumes, size, forced):
    patches = Subset(RandomPatches(volumes, 1, 60, 0.33, sampling="nnunet"), range(48))
    for batch in batches(patches, size):
        assert (batch["mask"].flatten() > 0).tolist() == [False] * (size - forced) + [True] * forced


def test_without_a_batch_nnunet_forces_by_chance(volumes):
    patches = RandomPatches(volumes, 1, 600, 0.33, sampling="nnunet")
    torch.manual_seed(0)
    for found in (list(patches), batches(patches, None)):
        assert sum(patch["mask"].item() > 0 for patch in found) == pytest.approx(200, abs=40)


def padded_patch(origin, size):
    padded = np.pad(case()["image"][0], 20, constant_values=-1)
    return padded[tuple(slice(at + 20, at + 20 + n) for at, n in zip(origin, size, strict=True))]


@pytest.mark.parametrize("flip", [None, True])
def test_nnunet_pads_both_sides_and_overhangs_the_far_edge(volumes, flip):
    volumes, size = ShardDataset(volumes.path, pad={"image": -1}), (14, 8, 8)
    augment = Augment(flip=flip) if flip else None
    patches = RandomPatches(volumes, size, 80, 0.5, sampling="nnunet", augment=augment)
    (batch,) = batches(patches, 80)
    assert set(batch["origin"][:, 0].tolist()) == {-3, -2}
    assert batch["origin"][:40, 2].max() <= 22 and batch["origin"][40:, 2].max() == 25
    assert batch["origin"][:, 1:].min() == 0
    for image, origin, points in zip(
        batch["image"], batch["origin"], batch["nodules"], strict=True
    ):
        unflipped = np.array([6, 15, 8]) - origin.numpy()
        mirrored = np.flatnonzero(points[3].numpy() != unflipped)
        assert np.array_equal(image[0], np.flip(padded_patch(origin.tolist(), size), mirrored))


def test_nnunet_gives_one_result_by_every_path(volumes):
    options = {"sampling": "nnunet", "augment": Augment.nnunet(p=0.5)}
    plain = RandomPatches(volumes, 12, 12, 0.33, **options)
    transformed = RandomPatches(volumes, 12, 12, 0.33, transform=dict, **options)
    for ours, theirs in zip(batches(plain, 3), batches(transformed, 3, num_workers=2), strict=True):
        ours["nodules"], theirs["nodules"] = (b["nodules"].nan_to_num() for b in (ours, theirs))
        assert_same(ours, theirs)


@pytest.mark.parametrize("annotated", [1, 300])
def test_nnunet_centres_every_patch_on_an_annotated_voxel(tmp_path, annotated):
    mask = np.full((1, 40, 40, 40), 9, np.uint8)
    mask.reshape(-1)[:: 64_000 // annotated] = 0
    samples = [{"image": np.ones(mask.shape, np.float32), "mask": mask}]
    volumes = ShardDataset(shardloader.convert(samples, tmp_path / "s", ignore_label=9))
    for batch in batches(RandomPatches(volumes, 1, 30, 0.5, sampling="nnunet"), 2):
        assert not batch["mask"].any()
