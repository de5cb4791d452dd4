"""Patches, slices and batches go by roles."""

import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from shardloader import GridPatches, RandomPatches, ShardDataset, ShardLoader, Slices, convert
from tests.builders import assert_same, write_format_1, write_shards
from tests.fixtures.generate import HERE
from tests.roles.studies import SHAPE, cube, ruler, said, scan

POINTS = np.array([[1, 2, 3], [10, 8, 6], [5, 5, 3]])
ROLES = {"where": "target", "points": "points", "boxes": "boxes"}


def annotated(number):
    sample = {"image": scan()[None], "where": ruler(SHAPE), "mask": cube()[None]}
    return sample | {"points": POINTS[: number + 1], "boxes": np.array([[2, 2, 2, 6, 6, 6]])}


@pytest.fixture(params=["stored", "overridden", "format 1"])
def volumes(request, tmp_path):
    samples = list(map(annotated, range(3)))
    if request.param == "stored":
        return ShardDataset(convert(samples, tmp_path / "s", roles=ROLES, compress=True))
    write = write_shards if request.param == "overridden" else write_format_1
    return ShardDataset(write(tmp_path / "s", samples), roles=ROLES)


def batches(data, **options):
    with ShardLoader(data, 3, True, seed=0, num_workers=0, **options) as loader:
        return [{name: value.clone() for name, value in batch.items()} for batch in loader]


def box_around(mask):
    inside = np.argwhere(mask.numpy())
    return [*inside.min(0), *inside.max(0) + 1] if len(inside) else None


def box_or_none(box):
    low, high = box.reshape(2, -1)
    return box.tolist() if (high > low).all() else None


def test_a_batch_pads_points_with_nan(volumes):
    for data in (volumes, RandomPatches(volumes, 4)):
        (batch,) = batches(data)
        assert batch["points"].dtype == torch.float32
        assert_array_equal(batch["points"].isfinite().all(2).sum(1), batch["points_shape"][:, 0])
        assert sorted(batch["points_shape"][:, 0].tolist()) == [1, 2, 3]


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("kind", [RandomPatches, GridPatches])
def test_points_and_boxes_follow_a_patch(volumes, kind, transform):
    volumes.transform = transform
    torch.manual_seed(0)
    for patch in RandomPatches(volumes, 5, 10) if kind is RandomPatches else kind(volumes, 5):
        points = patch["points"].long()
        assert_array_equal(points + patch["where"][:, 0, 0, 0], POINTS[: len(points)])
        assert box_or_none(patch["boxes"][0]) == box_around(patch["mask"][0])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_slice_has_its_own_points_and_the_cuts_through_boxes(volumes, axis):
    seen = []
    for one in Slices(volumes, axis, context=1):
        assert (len(one["image"]), len(one["where"]), len(one["mask"])) == (3, 3, 1)
        assert box_or_none(one["boxes"][0]) == box_around(one["mask"][0])
        for number, point in enumerate(one["points"]):
            if point.isfinite().all():
                assert_array_equal(one["where"][(slice(None), *point.long())], POINTS[number])
                seen.append(number)
    assert sorted(seen) == [0, 0, 0, 1, 1, 2]


def test_user_code_changes_no_batch_of_points(volumes):
    for kind, argument in ((RandomPatches, 5), (Slices, 2)):
        plain, through = (batches(kind(volumes, argument, transform=t)) for t in (None, dict))
        torch.testing.assert_close(plain, through, equal_nan=True)


def test_other_is_left_alone_although_it_fits_the_grid(tmp_path):
    folder = convert([{"image": scan()[None], "atlas": scan()[None]}], tmp_path / "s")
    assert RandomPatches(ShardDataset(folder), 4)[0]["atlas"].shape == (1, 4, 4, 4)
    for transform in (None, dict):
        data = ShardDataset(folder, roles={"atlas": "other"}, transform=transform)
        assert RandomPatches(data, 4)[0]["atlas"].shape == (1, *SHAPE)


def test_patches_are_cut_from_the_grid_of_the_chosen_fields(tmp_path):
    sample = {"low": ruler((8, 8, 8)), "high": ruler((16, 16, 16)), "affine": np.eye(4)}
    folder = convert([sample], tmp_path / "s")
    with said() as texts:
        patch = GridPatches(ShardDataset(folder, fields=["low", "affine"]), 4, 0)[-1]
    assert (patch["low"].shape, patch["origin"].tolist(), texts) == ((3, 4, 4, 4), [4, 4, 4], [])
    assert_array_equal(patch["affine"], np.eye(4))  # It is the other grid's.
    with said() as texts:
        RandomPatches(ShardDataset(folder), 4)
    assert len(texts) == 1 and "'low'" in texts[0] and "another grid" in texts[0]


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ({"image": scan()[None], "nodules": POINTS[:2]}, "--role nodules=points"),
        ({"image": scan()[None], "origin": np.ones(3)}, "stored field 'origin'"),
        ({"image": scan(shape=(20, 24, 24))}, "volume[None]"),
    ],
)
def test_what_patches_would_get_wrong_is_said_once(tmp_path, sample, words):
    data = ShardDataset(convert([sample] * 4, tmp_path / "s"))
    with said() as texts, ShardLoader(RandomPatches(data, 4), 2, num_workers=1) as loader:
        assert len([*loader, *loader]) == 4
    assert len(texts) == 1 and words in texts[0]


@pytest.mark.parametrize("channels", [1, 12])
def test_a_waveform_is_cropped_in_time(tmp_path, channels):
    clips = [{"audio": ruler((channels, 400 + n))[1], "beats": np.arange(400 + n)} for n in (0, 1)]
    patch = RandomPatches(ShardDataset(convert(clips, tmp_path / "s")), 50)[0]
    assert patch["audio"].shape == (channels, 50)
    assert_array_equal(patch["audio"][0], patch["beats"])


def test_many_channels_of_a_waveform_need_a_size_for_its_axis(tmp_path):
    sample = {"eeg": np.ones((64, 1000), np.float32), "stage": np.arange(1000)}
    data = ShardDataset(convert([sample], tmp_path / "s"))
    with pytest.raises(ValueError, match=r"size=\(400,\)"):
        RandomPatches(data, 400)
    patch = RandomPatches(data, (400,))[0]
    assert (patch["eeg"].shape, patch["stage"].shape) == ((64, 400), (400,))


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"mask": "labels"}, "Choose from"),
        ({"gtv": "mask"}, "no such field"),
        ({"half": "points"}, r"\(N, 3\)"),
        ({"key": "image"}, "cannot be image"),
    ],
)
def test_wrong_roles_are_refused_on_opening(roles, message):
    with pytest.raises(ValueError, match=message):
        ShardLoader(HERE / "shards-v2/arrow", split="all", roles=roles)


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_folder_is_settled_on_opening_as_a_new_one_is(version, tmp_path):
    old, new = (ShardDataset(HERE / f"shards-v{n}/arrow", split="all") for n in (version, 3))
    assert old.snapshot().fields == new.snapshot().fields
    with said():
        assert_same(*(batches(RandomPatches(_only_masks(one), 2, 4, 1)) for one in (old, new)))


def _only_masks(data):
    return ShardDataset(data.path, split="all", fields=["mask"])


def test_an_older_folder_opens_although_a_split_is_missing(tmp_path):
    sizes = {"train": (4, 5), "test": (6, 7)}
    samples = {
        split: [{"ct": np.ones((1, n, n)), "seg": np.ones((1, n, n))} for n in own]
        for split, own in sizes.items()
    }
    folder = write_format_1(tmp_path / "s", samples)
    shutil.move(folder / "00000.arrow", tmp_path)
    assert RandomPatches(ShardDataset(folder, split="test"), 3)[0]["seg"].shape == (1, 3, 3)
