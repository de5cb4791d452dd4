"""Samples whose shapes invite a wrong guess."""

import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from shardloader import (
    Augment,
    RandomPatches,
    ShardDataset,
    ShardLoader,
    Slices,
    SourceError,
    convert,
)
from tests.roles.studies import cube, nnunet_task, said


def noise(*shape, dtype="float32"):
    return (np.random.default_rng(0).random(shape) * 99 + 5).astype(dtype)


def ones(*shape):
    return np.ones(shape, np.uint8)


@pytest.fixture
def stored(tmp_path):
    def store(*samples, name="out", **options):
        return ShardDataset(convert(list(samples), tmp_path / name, jobs=1, **options).path)

    return store


def shapes(sample):
    return {name: tuple(value.shape) for name, value in sample.items() if name != "affine"}


@pytest.mark.parametrize(
    ("image", "mask"),
    [((3, 32, 32), (4, 4)), ((3, 32, 32), (20, 20)), ((4, 20, 24, 2), (1, 1, 24, 1))],
)
def test_a_smaller_mask_does_not_take_the_images_place(stored, image, mask):
    sample = stored({"x": noise(*image), "mask": ones(*mask)}, normalize="zscore")[0]
    assert abs(sample["x"].mean()) < 1e-4


@pytest.mark.parametrize(
    ("image", "mask", "wanted"),
    [
        ((32, 200), (200,), (32, 8)),
        ((4, 20, 24), (24,), (4, 20, 8)),
        ((10, 20, 24), (20, 24), (10, 8, 8)),
    ],
)
def test_a_mask_with_fewer_axes_shows_which_are_cut(stored, image, mask, wanted):
    dataset = stored({"x": noise(*image), "mask": ones(*mask), "affine": np.eye(4)})
    patch = shapes(RandomPatches(dataset, 8)[0])
    assert (patch["x"], patch["mask"]) == (wanted, wanted[-len(mask) :])


def test_narrow_grey_pictures_are_no_waveforms(stored):
    dataset = stored(*({"image": ones(rows, 130)} for rows in (14, 16, 18)), size=32)
    assert {tuple(sample["image"].shape) for sample in dataset} == {(32, 32)}


def test_it_is_said_if_only_some_samples_are_taken_for_waveforms(stored):
    with said() as texts:
        stored(*({"image": noise(rows, 130)} for rows in (14, 18)), size=32)
    assert any("give --size two numbers" in text for text in texts)


def test_a_copy_with_its_channels_last_does_not_stop_patches(stored, tmp_path):
    stored({"image": ones(3, 20, 24), "raw": ones(20, 24, 3)})
    patch = RandomPatches(ShardDataset(tmp_path / "out", fields=["image"]), 8)[0]
    assert patch["image"].shape == (3, 8, 8)


def test_a_stated_mask_has_its_channels_moved_with_its_pictures(stored):
    roles = {"image": "image", "gt": "mask"}
    dataset = stored({"image": ones(20, 24, 3), "gt": ones(20, 24, 2)}, roles=roles)
    assert shapes(dataset[0]) == {"image": (3, 20, 24), "gt": (2, 20, 24)}


def test_array_files_with_their_channels_last_take_a_size_once_their_role_is_stated(tmp_path):
    (tmp_path / "files").mkdir()
    np.save(tmp_path / "files/a.npy", ones(20, 24, 3))
    made = convert(tmp_path / "files", tmp_path / "out", roles={"image": "image"}, size=8)
    assert made.fields["image"].shape == (3, 8, 8)


def test_a_series_of_volumes_remembers_its_source_grid(stored):
    sample = {"image": noise(2, 3, 12, 13, 14), "mask": ones(1, 12, 13, 14), "affine": np.eye(4)}
    reader = stored(sample, size=(8, 8, 8)).snapshot().shards.reader
    assert_array_equal(reader.value("shardloader.source_shape", 0), (12, 13, 14))


def test_complex_arrays_are_cropped(stored):
    kspace = noise(4, 20, 24, dtype="complex64")
    assert_array_equal(stored({"kspace": kspace}, size=(8, 8))[0]["kspace"], kspace[:, 6:14, 8:16])


@pytest.mark.parametrize("name", ["visible", "attention_mask"])
def test_flags_beside_a_picture_do_not_stop_resizing(stored, name):
    sample = stored({"image": ones(3, 20, 24), name: np.ones((2, 17), bool)}, size=8)[0]
    assert shapes(sample) == {"image": (3, 8, 8), name: (2, 17)}


def test_booleans_that_are_the_only_array_are_the_image(stored):
    assert stored({"vox": cube()[None] > 0}, dtype="float32")[0]["vox"].is_floating_point()


def test_channel_names_that_repeat_cannot_contradict_each_other(tmp_path):
    folders = []
    for name, second in (("a", "noNorm"), ("b", "CT")):
        root = nnunet_task(tmp_path / name, {"CT": 1, "other": 2}, {"background": 0}, [cube()])
        description = root / "dataset.json"
        description.write_text(description.read_text().replace("other", second))
        folders.append(convert(root, tmp_path / f"{name}.shards", jobs=1).path)
    with said() as texts:
        assert len(ShardDataset(folders)) == 2
    assert any("cannot be matched by name" in text for text in texts)


def test_a_one_hot_mask_is_padded_with_its_background(stored):
    mask = np.stack([cube() == 0, cube() == 1]).astype(np.uint8)
    dataset = stored({"image": noise(1, *mask.shape[1:]), "mask": mask}, size=16)
    assert (dataset[0]["mask"].sum(0) == 1).all()
    patches = RandomPatches(dataset, 1, per_volume=20, foreground=1)
    assert all(patch["mask"][1].item() == 1 for patch in patches)


@pytest.mark.parametrize(
    "view",
    [
        lambda path: ShardDataset(path, transform=dict),
        lambda path: ShardDataset(path) + ShardDataset(path),
        lambda path: Slices(ShardDataset(path)),
    ],
)
def test_stated_roles_outlive_a_copy(stored, tmp_path, view):
    sample = {"image": noise(1, 12, 10, 8), "gtv": cube()[None], "dose": noise(1, 12, 10, 8)}
    stored(sample, roles={"gtv": "mask", "dose": "target"}, ignore_label=4)
    fields = convert(view(tmp_path / "out"), tmp_path / "copy", jobs=1).fields
    assert (fields["gtv"].role, fields["gtv"].ignore, fields["dose"].role) == ("mask", 4, "target")


def test_points_in_a_volume_without_a_channel_axis_get_advice_that_works(stored):
    with pytest.raises(SourceError, match=r"volume\[None\]"):
        stored({"image": noise(20, 20, 20), "p": noise(3, 3)}, roles={"p": "points"})


def test_an_empty_list_of_boxes_takes_a_role_at_loading(stored, tmp_path):
    stored(*({"image": ones(3, 20, 24), "boxes": [[2.0, 4, 10, 12]] * n} for n in (0, 2)))
    patches = RandomPatches(ShardDataset(tmp_path / "out", roles={"boxes": "xyxy"}), 8)
    assert [len(patch["boxes"]) for patch in patches] == [0, 2]


def test_stated_roles_reach_the_device_through_a_sum_of_datasets(stored):
    sample = {"image": noise(1, 12, 10, 8), "gtv": cube(3)[None]}
    dataset, augment = stored(sample, roles={"gtv": "mask"}), Augment(rotate=20, noise=(1, 1))
    (batch,) = ShardLoader(dataset + dataset, 2, num_workers=0, device_transform=augment)
    assert batch["gtv"].unique().tolist() == [0, 3]


def test_a_palette_picture_named_like_a_mask_gives_its_classes(stored):
    picture, file = Image.fromarray(np.arange(6, dtype=np.uint8).reshape(2, 3) % 3), io.BytesIO()
    picture.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    picture.save(file, "png")
    Image.new("RGB", (3, 2)).save(image := io.BytesIO(), "png")
    sample = stored({"image": image, "segmentation": file})[0]
    assert sample["segmentation"].tolist() == [[[0, 1, 2]] * 2]


def test_a_picture_with_its_channels_last_can_be_mirrored(stored, tmp_path):
    picture = stored({"image": noise(20, 24, 3, dtype="uint8")})[0]["image"]
    mirrored = ShardDataset(tmp_path / "out", augment=Augment(flip=(0,)))
    seen = {mirrored[0]["image"].numpy().tobytes() for _ in range(40)}
    assert seen == {one.numpy().tobytes() for one in (picture, picture.flip(1))}
