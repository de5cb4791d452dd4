"""Filters and mixtures under the loader: batches, patches, ranks, weights and resuming."""

import nibabel
import numpy as np
import pytest
import torch

from shardloader import (
    Augment,
    GridPatches,
    RandomPatches,
    ShardDataset,
    ShardLoader,
    Stitcher,
    save_nifti,
)
from shardloader.schema import SOURCE_AFFINE, SOURCE_SHAPE
from tests.builders import assert_same, write_shards
from tests.shards.cohorts import cohort, visits, with_table


@pytest.fixture
def adni(tmp_path):
    return cohort(tmp_path / "adni")


def mixed(adni, shape=(1, 6, 3, 4), **options):
    """Rows of two folders, with other keys, types and classes in the second."""
    columns = visits() | {"label": ["MCI", "AD"] * 6}
    columns["key"] = [f"other-{key}" for key in columns["key"]]
    other = cohort(adni.parent / "other", columns, ["MCI", "AD"], shape, "float32")
    return ShardDataset([adni, other], split="train", **options).where(site=["a", "c"])


def keys(batches):
    return [key for batch in batches for key in batch["key"]]


@pytest.mark.parametrize(
    ("first", "second", "workers"),
    [((1, 2, 2), (1, 2, 2), 0), ((1, 80, 80), (1, 80, 80), 0), ((1, 80, 80), (1, 90, 70), 1)],
    ids=["tiny", "large", "padded"],
)
def test_batches_of_a_mixture_equal_its_collated_samples(tmp_path, first, second, workers):
    data = mixed(cohort(tmp_path / "adni", shape=first), second, pad={"image": -1})
    order = [7, 0, 9, 3, 3, 5, 1, 8, 2]
    batches = list(ShardLoader(data, 4, sampler=order, num_workers=workers))
    for start, batch in zip((0, 4, 8), batches, strict=True):
        assert_same(batch, data.collate([data[index] for index in order[start : start + 4]]))
    labels = [data.classes[label] for batch in batches for label in batch["label"]]
    assert labels == data.table["label"].take(order).to_pylist()


def test_patches_of_a_mixture_are_stitched_back(adni):
    data = mixed(adni)
    patches = GridPatches(data, 3)
    stitcher, volumes = Stitcher(patches), {}
    for batch in ShardLoader(patches, 5, num_workers=0):
        volumes.update(stitcher.add(batch, batch["image"]))
    assert list(volumes) == data.table["key"].to_pylist()
    for sample in data:
        torch.testing.assert_close(volumes[sample["key"]], sample["image"])


def test_a_prediction_is_saved_on_the_grid_that_its_own_folder_recorded(tmp_path):
    plain = {"key": "plain", "image": np.zeros((1, 4, 4, 4)), "affine": np.eye(4)}
    grid = {SOURCE_AFFINE: np.diag([2.0, 2, 2, 1]), SOURCE_SHAPE: np.array([2, 2, 2])}
    samples = {"a": plain, "b": plain | {"key": "resampled"} | grid}
    data = ShardDataset([write_shards(tmp_path / name, [one]) for name, one in samples.items()])
    for key, side in (("plain", 4), ("resampled", 2)):
        save_nifti(np.ones((4, 4, 4), np.uint8), data, key, tmp_path / "out.nii")
        assert nibabel.load(tmp_path / "out.nii").shape == (side,) * 3


def test_ranks_share_a_fold_without_overlap(adni):
    train, _ = ShardDataset(adni, split="train").fold(0)
    loaders = [ShardLoader(train, 1, True, seed=0, rank=rank, world_size=2) for rank in (0, 1)]
    assert sorted(keys(loaders[0]) + keys(loaders[1])) == sorted(train.table["key"].to_pylist())


@pytest.mark.parametrize(("column", "value"), [("site", "rare"), ("fold", None)])
def test_balancing_draws_each_value_of_a_column_equally(tmp_path, column, value):
    columns = visits() | {"site": ["rare"] + ["common"] * 11, "fold": [None] + [0] * 11}
    data = ShardDataset(cohort(tmp_path / "s", columns), split="train")
    assert data.table[column][0].as_py() == value
    patches = RandomPatches(data, 2, per_volume=100)
    drawn = keys(ShardLoader(patches, 400, weights=f"balanced:{column}", seed=0, num_workers=0))
    assert 0.42 < drawn.count(columns["key"][0]) / len(drawn) < 0.58


def test_a_state_survives_a_corrected_label_and_refuses_other_samples(adni):
    def loader(**values):
        return ShardLoader(ShardDataset(adni, split="train").where(**values), 1, True)

    first = loader(fold=0)
    next(batches := iter(first))
    state, rest = first.state_dict(), keys(batches)
    with pytest.raises(ValueError, match="dataset"):
        loader(fold=1).load_state_dict(state)
    fields, classes = ["key", "label", "site", "age"], ["AD", "CN"]
    with_table(adni, visits() | {"label": ["AD"] * 12}, fields, classes)
    (resumed := loader(fold=0)).load_state_dict(state)
    assert keys(resumed) == rest
    with_table(adni, visits() | {"fold": [1, 0, 0, 1, 0, 0] + [1] * 6}, fields, classes)
    with pytest.raises(ValueError, match="dataset"):
        loader(fold=0).load_state_dict(state)


def test_an_empty_view_gives_no_batches(adni):
    assert list(ShardLoader(ShardDataset(adni, split="train").where(site=[]), 2)) == []


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_list_of_folders_is_not_taken_for_strings_in_silence(adni):
    with pytest.warns(UserWarning, match=r"ShardDataset\(\[") as caught:
        ShardLoader([str(adni), str(adni)], 2)
    assert caught[0].filename == __file__
    with pytest.raises(TypeError, match=r"ShardDataset\(\["):
        ShardLoader([adni], 2, split="train")
    assert list(ShardLoader(["some", "a\0" * 300], 2)) == [["some", "a\0" * 300]]


def test_a_stored_origin_does_not_change_how_a_device_transform_turns_patches(tmp_path):
    """A patch of one plane is no flat volume, which would be turned within that plane only."""
    image = np.random.default_rng(0).random((1, 6, 8, 8), np.float32)
    batches = []
    for name, more in ("plain", {}), ("with origin", {"origin": np.ones(3)}):
        path = write_shards(tmp_path / name, [{"image": image, **more}])
        patches = GridPatches(ShardDataset(path, fields=["image"]), (1, 8, 8))
        torch.manual_seed(0)
        batches += ShardLoader(patches, 6, num_workers=0, device_transform=Augment(rotate=30))
    assert_same(*batches)
