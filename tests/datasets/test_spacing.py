"""Patches at another spacing."""

import nibabel
import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.data import Subset

from shardloader import (
    Augment,
    GridPatches,
    RandomPatches,
    ShardDataset,
    ShardLoader,
    Stitcher,
    convert,
    save_nifti,
)
from shardloader.kernels import compiling
from tests.builders import assert_same, write_shards

EXTENT = (30, 24, 12)
AFFINE = np.array([[0, 0, -3, 30], [-1, 0, 0, 12], [0, 0.5, 0, -7], [0, 0, 0, 1]])
SPACING, RESPACED = (1.5, 2, 1), (20, 6, 36)
SLOPES = np.array([1, 2, 3])
ROLES = {"height": "target", "spots": "points", "boxes": "boxes"}
TURNS = Augment(rotate=25, scale=0.2, flip=True)


def world(affine, voxels):
    return nibabel.affines.apply_affine(np.asarray(affine), np.asarray(voxels))


def heights(affine, extent):
    return world(affine, np.moveaxis(np.indices(extent), 0, -1))[None] @ SLOPES


def case():
    rng, speck = np.random.default_rng(0), np.zeros((1, *EXTENT), np.uint8)
    speck[0, 13, 8, 5], speck[0, -1, -1, -1], speck[0, 0, 0, 0] = 1, 2, 3
    return {
        "key": "a",
        "image": rng.integers(1000, size=(2, *EXTENT), dtype=np.int16),
        "mask": rng.integers(5, size=(1, *EXTENT), dtype=np.uint8),
        "speck_mask": speck,
        "height": heights(AFFINE, EXTENT),
        "spots": np.array([[12.3, 9, 5.5]]),
        "boxes": np.array([[3.0, 4, 2, 9, 12, 5]]),
        "age": np.float32(70),
        "affine": AFFINE,
    }


@pytest.fixture(scope="module", params=[None, "zstd"])
def volumes(request, tmp_path_factory):
    folder, roles = tmp_path_factory.mktemp("spacing") / "s", {**ROLES, "speck_mask": "mask"}
    write_shards(folder, [case()], roles=roles, codec=request.param)
    return ShardDataset(folder, pad={"height": np.nan})


@pytest.fixture(params=["compiled", "without Numba"])
def either_way(request, monkeypatch):
    if request.param == "without Numba":
        monkeypatch.setattr(compiling, "has_numba", lambda: False)


def stored(tmp_path, *samples, **options):
    write_shards(tmp_path / "s", list(samples))
    return ShardDataset(tmp_path / "s", **options)


def one_batch(patches, **options):
    (batch,) = ShardLoader(patches, len(patches), seed=0, **{"num_workers": 0, **options})
    return batch


def resized(image, size):
    """By torch, which has antialiasing in 2D only."""
    image = torch.as_tensor(image).float()
    for _ in range(3):
        shape = (image.shape[2], size[-1])
        image = functional.interpolate(image, shape, mode="bilinear", antialias=True)
        image, size = image.movedim(3, 1), size[:-1]
    return image


def test_a_whole_volume_is_resized_as_by_torch(volumes, either_way):
    (patch,) = GridPatches(volumes, (None, None, None), spacing=SPACING)
    torch.testing.assert_close(
        patch["image"], resized(case()["image"], RESPACED), atol=0.01, rtol=0
    )
    assert np.allclose(patch["boxes"], [[2, 1, 6, 6, 3, 15]]) and patch["age"] == 70


def test_grid_and_masks_are_those_of_a_conversion(volumes, tmp_path):
    (converted,) = ShardDataset(convert([case()], tmp_path / "s", spacing=1.3, roles=ROLES))
    (patch,) = GridPatches(volumes, (None, None, None), spacing=1.3)
    for name in ("mask", "affine", "spots", "boxes"):
        torch.testing.assert_close(patch[name], converted[name], check_dtype=False)


@pytest.mark.parametrize("sampling", ["inside", "nnunet"])
def test_a_patch_is_a_box_of_the_resampled_volume(volumes, either_way, sampling):
    (whole,) = GridPatches(volumes, RESPACED, spacing=SPACING)
    batch = one_batch(RandomPatches(volumes, 9, 12, spacing=SPACING, sampling=sampling))
    assert batch["origin"][:, 2].max() > EXTENT[2]
    for name in ("image", "mask"):
        padded = functional.pad(whole[name], [9] * 6)
        for patch, (x, y, z) in zip(batch[name], batch["origin"] + 9, strict=True):
            torch.testing.assert_close(patch, padded[:, x : x + 9, y : y + 9, z : z + 9])


@pytest.mark.parametrize("augment", [None, TURNS])
@pytest.mark.parametrize("sampling", ["inside", "nnunet"])
def test_voxels_and_points_lie_where_the_affine_says(volumes, augment, sampling):
    options = {"around": "spots", "sampling": sampling, "augment": augment}
    batch = one_batch(RandomPatches(volumes, (5, 2, 5), 8, 1, spacing=(2, 1.5, 1), **options))
    for height, spots, affine in zip(batch["height"], batch["spots"], batch["affine"], strict=True):
        at = world(np.linalg.solve(AFFINE, affine), np.moveaxis(np.indices((5, 2, 5)), 0, -1))
        is_clear_of_edges = ((at >= (3, 4, 1)) & (at <= (26, 19, 10))).all(-1)
        assert is_clear_of_edges.mean() > 0.5
        errors = height.numpy() - heights(affine, (5, 2, 5))
        assert np.abs(errors[0, is_clear_of_edges]).max() < 1e-3
        assert np.allclose(world(affine, spots), world(AFFINE, case()["spots"]), atol=1e-4)
        assert augment or np.allclose(affine[:3, :3].norm(dim=0), (2, 1.5, 1))


@pytest.mark.parametrize("augment", [None, TURNS])
@pytest.mark.parametrize("spacing", [1.5, 2, 3, 3.7])
def test_stripes_too_fine_for_the_spacing_turn_grey(tmp_path, spacing, augment):
    stripes = np.indices((60, 60, 60)).sum(0)[None] % 2 * np.float32(2) - 1
    volumes = stored(tmp_path, {"image": stripes, "affine": np.eye(4)})
    batch = one_batch(RandomPatches(volumes, 6, 4, spacing=(spacing, 1, 1), augment=augment))
    assert batch["image"][:, :, 1:-1].abs().max() < 0.35  # Skipping voxels leaves up to 1.
    assert batch["image"][:, :, 1:-1].abs().mean() < 0.12


@pytest.mark.parametrize("spacing", [0.4, 2, (4.4, 2.9, 7)])
@pytest.mark.parametrize(
    "options", [{}, {"augment": TURNS}, {"sampling": "nnunet"}], ids=["plain", "turned", "nnunet"]
)
@pytest.mark.parametrize("label", [1, 2, 3])
def test_a_foreground_patch_shows_even_a_single_voxel(volumes, spacing, options, label):
    patches = RandomPatches(
        volumes, 3, 4, {label: 1}, around="speck_mask", spacing=spacing, **options
    )
    assert (one_batch(patches)["speck_mask"] == label).flatten(1).any(1).all()


def test_every_path_gives_the_same_patches(volumes):
    def patches(dataset, **options):
        return RandomPatches(dataset, 7, 6, 0.5, around="spots", spacing=SPACING, **options)

    expected = one_batch(patches(volumes))
    held = ShardDataset(volumes.path, pad={"height": np.nan}, transform=dict)
    others = patches(held), patches(volumes, transform=dict), patches(volumes, augment=Augment())
    batches = [*map(one_batch, others), one_batch(patches(volumes), num_workers=1)]
    for batch in batches:
        assert_same(*({**one, "height": one["height"].nan_to_num()} for one in (batch, expected)))


def test_the_stored_spacing_changes_no_value_and_spreads_no_nan(tmp_path, either_way):
    image = np.random.default_rng(0).random((1, 5, 6, 7), np.float32)
    image[0, 2, 3, 4] = np.nan
    volumes = stored(tmp_path, {"image": image, "affine": AFFINE})
    (patch,) = GridPatches(volumes, (5, 6, 7), spacing=(1, 0.5, 3))
    assert np.array_equal(patch["image"], image, equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "delivered"),
    [
        ((3, 8, 8), "uint8", "uint8"),
        ((1, 8, 8, 8), "uint8", "float32"),
        ((1, 8, 8, 8), "complex128", "complex64"),
        ((1, 8, 8, 1), "float64", "float32"),
    ],
)
def test_types_are_as_under_augment(tmp_path, either_way, shape, dtype, delivered):
    value = 201 + 3j if dtype.startswith("complex") else 201
    sample = {"image": np.full(shape, value, dtype), "affine": np.eye(4, dtype=int)}
    (patch,) = GridPatches(stored(tmp_path, sample), [None] * (len(shape) - 1), spacing=1.6)
    assert patch["image"].shape[1:3] == (5, 5) and patch["affine"][0, 0] == 1.6
    assert patch["image"].numpy().dtype == delivered and np.allclose(patch["image"], value)


def test_cases_of_different_spacings_come_out_alike(tmp_path):
    samples = [
        {"image": np.ones((1, *[24 // size] * 3), np.float32), "affine": np.diag([size] * 3 + [1])}
        for size in (1, 4)
    ]
    batch = one_batch(GridPatches(stored(tmp_path, *samples), 6, overlap=0, spacing=2))
    assert len(batch["image"]) == 16 and np.allclose(batch["image"], 1)
    assert torch.equal(batch["origin"][:8], batch["origin"][8:])


@pytest.mark.parametrize("spacing", [0.8, (1.7, 1.2, 4.1)])
def test_predictions_on_the_grid_are_saved_on_the_source(tmp_path, spacing):
    source = {"key": "a", "image": heights(AFFINE, EXTENT), "affine": AFFINE}
    volumes = ShardDataset(convert([source], tmp_path / "s", orient="RAS", spacing=(2.5, 1.1, 0.7)))
    grid = GridPatches(volumes, 12, spacing=spacing)
    batch, level = one_batch(grid), source["image"].mean() + 0.4
    scores = torch.cat([torch.full_like(batch["image"], level), batch["image"]], 1)
    ((_, stitched),) = Stitcher(grid).add(batch, scores)
    Stitcher(grid, argmax=True, save_to=tmp_path).add(batch, scores)
    save_nifti(stitched, Subset(grid, [0]), "a", tmp_path / "scores.nii")
    saved, classes = (nibabel.load(tmp_path / n).get_fdata() for n in ("scores.nii", "a.nii.gz"))
    inner = np.s_[7:-7, 11:-11, 2:-2]
    assert np.allclose(saved[inner][..., 1], source["image"][0][inner], atol=0.3)
    assert np.allclose(saved[..., 0], level) and np.array_equal(classes, saved.argmax(-1))
    with pytest.raises(ValueError, match="If the patches have a spacing"):
        save_nifti(stitched, volumes, "a", tmp_path / "scores.nii")


@pytest.mark.parametrize("kind", [RandomPatches, GridPatches])
def test_a_saved_state_notices_another_spacing(volumes, kind):
    first, second = (
        ShardLoader(kind(Subset(volumes, [0, 0]), 40, spacing=s), num_workers=0) for s in (1, 2)
    )
    next(iter(first))
    with pytest.warns(Warning, match=r"spacing \(1.0, 1.0, 1.0\).*spacing \(2.0"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize("spacing", [0, -1, np.nan, np.inf, (1, 2), "median", True, (1, None, 1)])
def test_a_wrong_spacing_is_refused(volumes, spacing):
    with pytest.raises(ValueError, match="Give millimetres above 0"):
        RandomPatches(volumes, 4, spacing=spacing)


@pytest.mark.parametrize("kind", [RandomPatches, GridPatches])
@pytest.mark.parametrize(
    ("more", "message"),
    [({}, "'image' has no affine"), ({"affine": np.diag([1.0, 0, 1, 1])}, "voxels of 'a' measure")],
)
def test_voxels_without_a_size_are_refused(tmp_path, kind, more, message):
    volumes = stored(tmp_path, {"key": "a", "image": np.ones((1, 4, 4, 4)), **more})
    with pytest.raises(ValueError, match=message):
        kind(volumes, 4, spacing=2)[0]


def test_a_mask_that_would_be_blended_gets_a_warning(tmp_path):
    sample = {name: case()[name] for name in ("image", "affine")} | {"gtv": case()["mask"]}
    with pytest.warns(UserWarning, match="'gtv' counts as an image"):
        RandomPatches(stored(tmp_path, sample), 4, spacing=2)
