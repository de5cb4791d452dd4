"""Real MONAI and TorchIO datasets and transforms."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from shardloader import ShardLoader
from tests.builders import assert_same

monai = pytest.importorskip("monai")
tio = pytest.importorskip("torchio")
transforms = monai.transforms


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    import nibabel

    folder = tmp_path_factory.mktemp("volumes")
    for index in range(6):
        volume = np.random.default_rng(index).random((30, 31, 32), np.float32)
        nibabel.Nifti1Image(volume, np.diag([index + 1.0, 1, 1, 1])).to_filename(
            folder / f"{index}.nii"
        )
    return sorted(folder.iterdir())


def monai_dataset(files, *more):
    load = transforms.LoadImaged("image", ensure_channel_first=True)
    return monai.data.Dataset([{"image": f} for f in files], transforms.Compose([load, *more]))


def torchio_dataset(files, transform=None):
    return tio.SubjectsDataset([tio.Subject(image=tio.ScalarImage(f)) for f in files], transform)


@pytest.mark.parametrize("collate_fn", [None, monai.data.list_data_collate])
def test_meta_tensors_keep_their_type_and_metadata(files, collate_fn):
    dataset = monai_dataset(files, transforms.Flipd("image", 0))
    options = {"batch_size": 2, "num_workers": 2, "collate_fn": collate_fn}
    loader = ShardLoader(dataset, **options)
    for ours, stock in zip(loader, DataLoader(dataset, **options), strict=True):
        assert_same(ours, stock)
        assert type(ours["image"]) is monai.data.MetaTensor
        assert torch.equal(ours["image"].affine, stock["image"].affine)
        assert ours["image"].is_batch == stock["image"].is_batch
        assert len(ours["image"].applied_operations) == len(stock["image"].applied_operations)
    assert loader.stats().lent


def test_torchio_subjects_batch_as_under_the_stock_loader(files):
    dataset = torchio_dataset(files)
    collate_fn = tio.SubjectsLoader(dataset).collate_fn
    for options in ({}, {"collate_fn": collate_fn}):
        ours = ShardLoader(dataset, 2, num_workers=2, **options)
        for pair in zip(ours, DataLoader(dataset, 2, **options), strict=True):
            assert type(pair[0]) is type(pair[1])
            assert_same(*(dict(batch["image"]) for batch in pair))


@pytest.mark.parametrize("library", ["monai", "torchio", "monai in a closure"])
def test_random_transforms_repeat_by_seed_and_never_between_batches(files, library):
    def make():
        if library == "torchio":
            return torchio_dataset(files[:1] * 6, tio.RandomNoise())
        noise = transforms.Compose([transforms.RandGaussianNoised("image", prob=1)])
        noise.set_random_state(np.random.default_rng().integers(2**31))
        blank = [{"image": torch.zeros(1, 30, 31, 32)}] * 6  # LoadImaged takes a second each time.
        return monai.data.Dataset(blank, noise if library == "monai" else lambda s: noise(s))

    def corners(workers):
        loader = ShardLoader(make(), num_workers=workers, seed=0)
        images = [batch["image"] for _ in range(2) for batch in loader]
        return [(i["data"] if library == "torchio" else i).flatten()[0].item() for i in images]

    assert corners(0) == corners(2)
    assert len(set(corners(2))) == 12


class Twins:
    """An image's and a mask's transforms, kept in step by one seed; and a third with its own."""

    def __init__(self):
        crop = pytest.importorskip("monai.transforms").RandSpatialCrop
        self.crops = [crop((4, 4)).set_random_state(seed) for seed in (7, 7, 8)]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return [int(crop(torch.arange(4096).reshape(1, 64, 64)).min()) for crop in self.crops]


@pytest.mark.parametrize("workers", [0, 2])
def test_monai_transforms_that_were_in_step_stay_in_step(workers):
    image, mask, other = zip(*ShardLoader(Twins(), None, num_workers=workers, seed=0), strict=True)
    assert image == mask != other
    assert len(set(image)) == 8
