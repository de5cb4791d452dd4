import sys

import nibabel
import numpy as np
import pytest
import torch

import shardloader
from shardloader import GridPatches, ShardDataset, ShardLoader, Stitcher, save_nifti

AFFINE = np.array([[0, 0, -2, 30], [-1, 0, 0, 12], [0, 1.5, 0, -7], [0, 0, 0, 1]])


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("task")
    for index, extent in enumerate([(30, 24, 20), (22, 27, 18)]):
        image, mask = np.zeros(extent, np.float32), np.zeros(extent, np.uint8)
        image[2:-3, 4:-2, 1:-1] = (
            np.random.default_rng(index).random(np.subtract(extent, (5, 6, 2))) + 1
        )
        mask[4:14, 6:18, 3:12], mask[14:19, 8:16, 5:15] = 1, 4
        for folder, array in (("imagesTr", image), ("labelsTr", mask)):
            (root / folder).mkdir(exist_ok=True)
            nibabel.Nifti1Image(array, AFFINE).to_filename(root / folder / f"case{index}.nii.gz")
    return root


def converted(tree, tmp_path, **options):
    shardloader.convert(tree, tmp_path / "s", to="arrow", jobs=1, **options)
    return ShardDataset(tmp_path / "s")


@pytest.mark.parametrize("weights", ["gaussian", "uniform"])
def test_stitching_the_patches_themselves_restores_each_volume(tree, tmp_path, weights):
    dataset = converted(tree, tmp_path)
    patches = GridPatches(dataset, (8, 12, 19), overlap=0.5)
    stitcher, volumes = Stitcher(patches, weights), {}
    for batch in ShardLoader(patches, 5, num_workers=0):
        volumes.update(stitcher.add(batch, batch["image"]))
        assert len(stitcher.pending) <= 1
    assert not stitcher.pending
    for sample in dataset:
        torch.testing.assert_close(volumes[sample["key"]], sample["image"])


def test_gaussian_weights_favour_the_nearer_centre(tmp_path):
    shardloader.convert([{"key": "a", "image": np.ones((1, 1, 12))}], tmp_path / "s", to="arrow")
    patches = GridPatches(ShardDataset(tmp_path / "s"), (1, 8), overlap=0.5)
    (batch,) = ShardLoader(patches, 2)
    guesses = torch.tensor([0.0, 1.0]).view(2, 1, 1, 1).expand(2, 1, 1, 8)
    ((_, even),) = Stitcher(patches, "uniform").add(batch, guesses)
    ((_, smooth),) = Stitcher(patches).add(batch, guesses)
    assert even.flatten().tolist() == [0] * 4 + [0.5] * 4 + [1] * 4
    assert smooth[0, 0, 4] < 0.01 and smooth[0, 0, 7] > 0.99
    with pytest.raises(ValueError, match="channel axis"):
        Stitcher(patches).add(batch, guesses[:, 0])


@pytest.mark.parametrize("options", [{"rank": 0, "world_size": 2}, {"shuffle": True, "seed": 0}])
def test_patches_that_leave_a_volume_unfinished_warn_once(tree, tmp_path, options):
    patches = GridPatches(converted(tree, tmp_path), 12)
    stitcher = Stitcher(patches)
    with pytest.warns(RuntimeWarning, match="still lacks patches") as caught:
        for batch in ShardLoader(patches, 2, num_workers=0, **options):
            stitcher.add(batch, batch["image"])
    assert len(caught) == 1
    assert len(stitcher.pending) == (2 if "rank" in options else 0)


def test_what_would_stitch_wrongly_is_refused(tree, tmp_path):
    dataset = converted(tree, tmp_path)
    patches = GridPatches(dataset, 12)
    batch, stitcher = patches.collate([patches[2]]), Stitcher(patches)
    with pytest.raises(TypeError, match="argmax"):
        stitcher.add(batch, batch["mask"])
    stitcher.add(batch, batch["image"].bfloat16())
    with pytest.raises(ValueError, match="added before"):
        stitcher.add(batch, batch["image"])
    with pytest.raises(ValueError, match="another grid"):
        Stitcher(GridPatches(dataset, 12, overlap=0.5)).add(batch, batch["image"])
    with pytest.raises(TypeError, match="Give GridPatches"):
        Stitcher(dataset)


def written_back(tree, dataset, tmp_path, field, folder):
    for index, sample in enumerate(dataset):
        values = sample[field].long() if field == "mask" else sample[field]
        save_nifti(values, dataset, sample["key"], path := tmp_path / "out" / f"{index}.nii.gz")
        ours, source = nibabel.load(path), nibabel.load(tree / folder / f"case{index}.nii.gz")
        assert np.array_equal(ours.affine, source.affine)
        assert ours.get_data_dtype() == source.get_data_dtype()
        yield ours.get_fdata(), source.get_fdata()


@pytest.mark.parametrize(
    "options", [{}, {"orient": "RAS"}, {"orient": "RAS", "crop_foreground": True, "size": (33,)}]
)
def test_a_stored_volume_written_back_is_its_source(tree, tmp_path, options, monkeypatch):
    dataset = converted(tree, tmp_path, **options)
    monkeypatch.setitem(sys.modules, "scipy.ndimage", None)  # The conversion needed none either.
    for field, folder in (("mask", "labelsTr"), ("image", "imagesTr")):
        for ours, source in written_back(tree, dataset, tmp_path, field, folder):
            assert np.array_equal(ours, source)


@pytest.mark.parametrize("spacing", [0.7, 1.8])
def test_a_resampled_mask_overlays_its_source(tree, tmp_path, spacing):
    dataset = converted(tree, tmp_path, orient="RAS", spacing=(spacing,), crop_foreground=True)
    for ours, source in written_back(tree, dataset, tmp_path, "mask", "labelsTr"):
        assert set(np.unique(ours)) == {0, 1, 4}
        overlap = ((ours == source) & (source > 0)).sum()
        assert 2 * overlap / ((ours > 0).sum() + (source > 0).sum()) > (
            0.99 if spacing < 1 else 0.85
        )


def test_a_prediction_that_does_not_fit_is_refused(tree, tmp_path):
    dataset = converted(tree, tmp_path)
    with pytest.raises(ValueError, match=r"\(30, 24, 20\)"):
        save_nifti(torch.zeros(30, 27, 20), dataset, dataset[0]["key"], tmp_path / "a.nii")
    with pytest.raises(KeyError, match="nobody"):
        save_nifti(torch.zeros(30, 24, 20), dataset, "nobody", tmp_path / "a.nii")


def saved(prediction, dataset, tmp_path):
    save_nifti(prediction, dataset, dataset[0]["key"], path := tmp_path / "saved.nii.gz")
    return nibabel.load(path).get_fdata()


@pytest.mark.parametrize("dtype", [torch.int64, torch.float16])
@pytest.mark.parametrize("spacing", [0.7, 4.2, 7])
def test_respacing_alone_leaves_no_voxel_without_a_prediction(tree, tmp_path, spacing, dtype):
    dataset = converted(tree, tmp_path, orient="RAS", spacing=spacing)
    assert (saved(torch.ones_like(dataset[0]["image"], dtype=dtype), dataset, tmp_path) == 1).all()


def test_what_was_cropped_away_becomes_0(tree, tmp_path):
    dataset = converted(tree, tmp_path, size=(29, 22, 20))
    expected = np.zeros((30, 24, 20))
    expected[:29, 1:23] = 1
    assert np.array_equal(saved(torch.ones(29, 22, 20), dataset, tmp_path), expected)


def test_padding_does_not_move_a_resampled_mask(tree, tmp_path):
    masks = []
    for size in (None, 61):
        dataset = converted(tree, tmp_path / str(size), spacing=(1.5, 2.25, 3), size=size)
        masks.append(saved(dataset[0]["mask"], dataset, tmp_path))
    assert np.array_equal(*masks)


def test_scores_land_where_they_are_in_the_world_after_a_rotation(tmp_path):
    turned = np.eye(4)
    turned[:3] = [[0.8, -0.6, 0, -3], [0.6, 0.8, 0, -9], [0, 0, 1.5, -2]]

    def heights(affine, extent):
        world = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(extent), 0, -1))
        return world[None] @ [1, 2, 3]

    def rotate(sample):
        return {**sample, "image": heights(turned, (24, 24, 8)), "affine": turned}

    source = {"key": "a", "image": heights(np.eye(4), (6, 7, 5)), "affine": np.eye(4)}
    dataset = ShardDataset(shardloader.convert([source], tmp_path / "s", transform=rotate))
    assert np.allclose(saved(dataset[0]["image"], dataset, tmp_path), source["image"][0])


@pytest.mark.parametrize(
    ("affines", "message"), [([np.diag([1, 1, 0, 1])], "singular"), ([AFFINE, -AFFINE], "repeats")]
)
def test_a_sample_without_one_grid_is_refused(tmp_path, affines, message):
    samples = [{"key": "a", "image": np.ones((1, 2, 2, 2)), "affine": one} for one in affines]
    dataset = ShardDataset(shardloader.convert(samples, tmp_path / "s"))
    with pytest.raises(ValueError, match=message):
        saved(torch.ones(2, 2, 2), dataset, tmp_path)
