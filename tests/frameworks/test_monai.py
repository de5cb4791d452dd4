"""as_monai=True against MONAI's own loading of the same files."""

import nibabel
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from shardloader import GridPatches, RandomPatches, ShardDataset, ShardLoader, Slices, convert

monai = pytest.importorskip("monai")
transforms = monai.transforms
BOTH = ["image", "mask"]
AFFINE = np.array([[0, -2.0, 0, 30], [0.5, 0, 0, -7], [0, 0, 3, 11], [0, 0, 0, 1]])


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    root = tmp_path_factory.mktemp("monai")
    files = []
    for case in range(2):
        image = np.random.default_rng(case).random((12, 10, 8), np.float32)
        files.append({"image": root / f"task/imagesTr/c{case}.nii"})
        files[-1]["mask"] = root / f"task/labelsTr/c{case}.nii"
        for name, array in (("image", image), ("mask", (image > 0.5).astype(np.uint8))):
            files[-1][name].parent.mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(array, AFFINE).to_filename(files[-1][name])
    convert(root / "task", root / "shards", jobs=1)
    return files, root / "shards"


def resampling():
    return [
        transforms.Orientationd(BOTH, axcodes="RAS"),
        transforms.Spacingd(BOTH, pixdim=1.5, mode=["bilinear", "nearest"]),
    ]


def inverted(batch, steps):
    batch["guess"] = batch["image"] * 2
    undo = transforms.Invertd("guess", steps, orig_keys="image")
    return [undo(sample)["guess"] for sample in monai.data.decollate_batch(batch)]


@pytest.mark.parametrize("loader", ["no workers", "a worker", "stock"])
def test_spacing_and_its_inverse_are_those_of_monais_own_loading(task, loader):
    files, shards = task
    load = transforms.LoadImaged(BOTH, ensure_channel_first=True)
    theirs = transforms.Compose([load, *resampling()])
    (expected,) = monai.data.DataLoader(monai.data.Dataset(files, theirs), batch_size=2)
    ours = transforms.Compose(resampling())
    data = ShardDataset(shards, as_monai=True, transform=ours)
    if loader == "stock":
        (batch,) = DataLoader(data, 2, collate_fn=data.collate)
    else:
        (batch,) = ShardLoader(data, 2, num_workers=int(loader == "a worker"))
    for name in BOTH:
        torch.testing.assert_close(batch[name].as_tensor().float(), expected[name].as_tensor())
        torch.testing.assert_close(batch[name].affine, expected[name].affine)
    torch.testing.assert_close(batch["affine"], expected["image"].affine)
    for back, wanted in zip(inverted(batch, ours), inverted(expected, theirs), strict=True):
        assert back.shape == (1, 12, 10, 8)
        torch.testing.assert_close(back.as_tensor(), wanted.as_tensor())
        np.testing.assert_allclose(back.affine, AFFINE, atol=1e-6)


@pytest.mark.parametrize("as_tuple", [False, True])
def test_the_affine_is_carried_where_fields_leave_it_out(task, as_tuple):
    options = {"fields": ["image"], "dtype": {"image": torch.float64}, "as_tuple": as_tuple}
    (batch,) = ShardLoader(task[1], 2, num_workers=0, as_monai=True, **options)
    (image,) = batch if as_tuple else batch.values()
    assert image.dtype is torch.float64
    np.testing.assert_allclose(image.affine, [AFFINE] * 2)


@pytest.mark.parametrize(
    "cut",
    [
        lambda data: RandomPatches(data, 4),
        lambda data: GridPatches(data, 8),
        lambda data: Slices(data),
    ],
    ids=["random patches", "grid patches", "slices"],
)
def test_parts_of_a_volume_carry_their_own_affine(task, cut):
    plain, meta = (
        next(iter(ShardLoader(cut(ShardDataset(task[1], as_monai=flag)), 2, True, seed=0)))
        for flag in (False, True)
    )
    assert list(plain) == list(meta) and type(plain["image"]) is torch.Tensor
    for name in BOTH:
        assert torch.equal(meta[name].as_tensor(), plain[name])
        assert torch.equal(meta[name].affine, plain["affine"])


def test_a_patch_of_a_resampled_volume_has_the_new_spacing(task):
    data = ShardDataset(task[1], as_monai=True, transform=transforms.Compose(resampling()))
    patch, volume = RandomPatches(data, 3)[0], data[0]["image"]
    corner = volume.affine @ torch.cat([patch["origin"], torch.ones(1)]).double()
    torch.testing.assert_close(patch["image"].affine[:, 3], corner)
    assert patch["image"].pixdim.tolist() == [1.5] * 3


def test_several_crops_of_a_sample_join_the_batch(task):
    crops = transforms.RandCropByPosNegLabeld(BOTH, "mask", 4, num_samples=3)
    (batch,) = ShardLoader(task[1], 2, num_workers=0, as_monai=True, transform=crops)
    assert batch["image"].shape == (6, 1, 4, 4, 4) and batch["key"] == ["c0"] * 3 + ["c1"] * 3
    assert torch.equal(batch["affine"], batch["image"].affine)
