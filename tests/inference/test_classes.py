"""Narrow types, and classes in place of scores."""

import itertools

import nibabel
import numpy as np
import pytest
import torch

from shardloader import GridPatches, ShardDataset, Slices, Stitcher, convert, save_nifti
from shardloader.inference import blending, classes

AFFINE = np.array([[0, 0, -2, 30], [-1, 0, 0, 12], [0, 1.5, 0, -7], [0, 0, 0, 1]])
TURNED = AFFINE @ [[0.8, -0.6, 0, 6], [0.6, 0.8, 0, -3], [0, 0, 1.3, 0], [0, 0, 0, 1]]
CONVERSIONS = {
    "as it is": {},
    "mirrored and cropped": {"orient": "RAS", "size": 12},
    "coarser": {"orient": "RAS", "spacing": 2.3},
    "finer and cropped": {"spacing": 0.9, "size": (22, 18, 19)},
    "turned": {"transform": lambda sample: {**sample, "affine": TURNED}},
}


def scan(tmp_path, extent=(17, 14, 11), **options):
    sample = {"key": "site/a", "image": np.ones((1, *extent), np.float32), "affine": AFFINE}
    return ShardDataset(convert([sample], tmp_path / "s", jobs=1, **options))


def stitched(parts, channels=4, order=slice(None), **options):
    """Of scores that differ from patch to patch. Class 1 wins throughout some of them."""
    stitcher, finished = Stitcher(parts, **options), []
    for index in range(len(parts))[order]:
        batch, generator = parts.collate([parts[index]]), torch.Generator().manual_seed(index)
        scores = torch.rand((1, channels, *batch["image"].shape[2:]), generator=generator)
        scores[:, 1] += index % 3 == 0
        finished += stitcher.add(batch, scores)
    ((_, result),) = finished
    assert not stitcher.pending
    return result


def loaded(path):
    return np.asarray(nibabel.load(path).dataobj)


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_saved_classes_are_the_best_of_the_interpolated_scores(tmp_path, conversion, monkeypatch):
    monkeypatch.setattr(classes, "_VOXELS_AT_ONCE", 500)
    monkeypatch.setattr(classes, "_SCORES_AT_ONCE", 2000)
    grid = GridPatches(scan(tmp_path, **CONVERSIONS[conversion]), (8, 9, 10), overlap=0.3)
    scores = stitched(grid)
    save_nifti(scores, grid, "site/a", tmp_path / "scores.nii")
    save_nifti(scores.numpy(), grid, "site/a", tmp_path / "classes.nii", argmax=True)
    assert torch.equal(stitched(grid, argmax=True, save_to=tmp_path), scores.argmax(0).byte())
    for path in (tmp_path / "classes.nii", tmp_path / "site/a.nii.gz"):
        assert np.array_equal(loaded(path), loaded(tmp_path / "scores.nii").argmax(-1))
        assert loaded(path).dtype == np.uint8
        assert np.array_equal(nibabel.load(path).affine, AFFINE)


@pytest.mark.parametrize(
    "cut",
    [
        lambda volumes: GridPatches(volumes, (6, 8, 16), overlap=0),
        lambda volumes: GridPatches(volumes, (14, 8, 10), overlap=(0.9, 0.5, 0)),
        lambda volumes: Slices(volumes, axis=1),
    ],
)
def test_classes_are_those_of_the_scores_for_any_grid_and_order(tmp_path, cut):
    parts, backwards = cut(scan(tmp_path)), slice(None, None, -1)
    found = stitched(parts, 300, backwards, argmax=True)
    assert found.max() > 255
    assert torch.equal(found, stitched(parts, 300, backwards).argmax(0).int())


def test_only_the_scores_that_await_a_patch_are_held():
    extent, starts = (200, 200, 60), [range(0, 161, 32)] * 2 + [(0, 20)]
    blend = blending.Blend(extent, starts, [torch.ones(40)] * 3, torch.float16, "cpu", True, 1)
    held = []
    for origin in itertools.product(*starts):
        list(blend.add(origin, torch.ones(1, 40, 40, 40)))
        held.append(sum(block.total.numel() for block in blend._blocks.values()))
    assert max(held) < 40 * 200 * 60 / 2 and held[-1] == 0  # Half of one layer of patches.


@pytest.mark.parametrize("size", [1e-3, 1, 6e4])
def test_float16_neither_vanishes_in_the_corners_nor_overflows(tmp_path, size):
    grid = GridPatches(scan(tmp_path, (40, 40, 40)), 32, overlap=0.9)
    batch = grid.collate(list(grid))
    ((_, scores),) = Stitcher(grid, dtype=torch.float16).add(batch, batch["image"] * size)
    assert scores.dtype == torch.float16
    assert (scores.float() / size - 1).abs().max() < 0.01


def test_volumes_are_held_on_the_chosen_device(tmp_path):
    grid = GridPatches(scan(tmp_path), 12)
    assert stitched(grid, device="meta").device.type == "meta"


@pytest.mark.parametrize(
    ("options", "scores", "message"),
    [
        ({"dtype": torch.uint8}, [0, 1], "dtype is torch.uint8"),
        ({"save_to": "."}, [0, 1], "Add argmax=True"),
        ({"argmax": True}, [1], "sigmoid"),
        ({"argmax": True}, [0, np.nan], "NaN"),
        ({"dtype": torch.float16}, [0, -1e6], "float16 cannot hold"),
    ],
)
def test_what_would_give_wrong_classes_is_refused(tmp_path, options, scores, message):
    grid = GridPatches(scan(tmp_path), 20)
    batch = grid.collate([grid[0]])
    with pytest.raises(ValueError, match=message):
        Stitcher(grid, **options).add(
            batch, batch["image"] * torch.tensor(scores).view(-1, 1, 1, 1)
        )


def test_a_change_of_channels_and_an_argmax_of_labels_are_refused(tmp_path):
    grid = GridPatches(scan(tmp_path), 12)
    stitcher = Stitcher(grid)
    stitcher.add(grid.collate([grid[0]]), torch.ones(1, 2, 12, 12, 12))
    with pytest.raises(ValueError, match="1 channels, but earlier ones had 2"):
        stitcher.add(grid.collate([grid[1]]), torch.ones(1, 1, 12, 12, 12))
    with pytest.raises(TypeError, match="leave argmax out"):
        save_nifti(torch.ones(17, 14, 11).long(), grid, "site/a", tmp_path / "a.nii", argmax=True)
