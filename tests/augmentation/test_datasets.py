"""`augment=` on the datasets, read from real shards by both loaders."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import shardloader
from shardloader import Augment, GridPatches, RandomPatches, ShardDataset, ShardLoader, Slices
from shardloader.schema import NUMBER_TYPES
from shardloader.shards.reader import Selection
from tests.augmentation.scans import oblique, ramp, scan, source_voxels
from tests.builders import assert_same, write_shards

EXTENT, AFFINE = (40, 36, 30), oblique((1, 1.2, 1.5))
TURN = Augment(rotate=30, scale=(0.7, 1.4), flip=True)
RICH = Augment.nnunet(p=0.6, elastic=2)


@pytest.fixture(scope="module")
def ramps(tmp_path_factory):
    """The image is a ramp in world space. One voxel, in a corner, is labelled."""
    mask = np.zeros((1, *EXTENT), np.uint8)
    mask[0, 1, 35, 0] = 1
    sample = {
        "image": ramp(AFFINE, EXTENT)[None].astype(np.float32),
        "mask": mask,
        "affine": AFFINE,
    }
    foreground = {"shardloader.foreground": np.array([[1, mask.argmax()]])}
    samples = [{"key": f"case{n}", **sample, **foreground} for n in range(3)]
    return write_shards(tmp_path_factory.mktemp("ramps") / "shards", samples)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    samples = [
        {"key": f"c{n}", **scan((14, 12 + n % 2, 10), dtype="int16", seed=n)} for n in range(6)
    ]
    return write_shards(tmp_path_factory.mktemp("scans") / "shards", samples)


def epoch(dataset, batch_size=2, **options):
    return list(ShardLoader(dataset, batch_size, True, **{"seed": 1, "num_workers": 0, **options}))


def test_a_turned_patch_has_tissue_in_its_corners_and_pad_outside_the_volume(ramps):
    volumes = ShardDataset(ramps, pad={"image": -999, "mask": -1}, dtype={"mask": torch.int64})
    beyond_the_box = 0
    for batch in epoch(RandomPatches(volumes, 16, 4, augment=TURN), 1):
        image, mask, affine = batch["image"][0, 0].numpy(), batch["mask"][0, 0], batch["affine"][0]
        at, ends = source_voxels(affine, (16,) * 3, AFFINE), np.reshape(EXTENT, (3, 1, 1, 1)) - 1
        inside, outside = (
            ((at >= 0) & (at <= ends)).all(0),
            ((at < -0.51) | (at > ends + 0.51)).any(0),
        )
        np.testing.assert_allclose(image[inside], ramp(affine, (16,) * 3)[inside], atol=1e-3)
        assert (image[outside] == -999).all() and (mask[outside] == -1).all()
        beyond_the_box += (at[:, inside] < batch["origin"].numpy().T - 1).any()
    assert beyond_the_box > 6


def test_only_the_region_that_the_map_touches_is_read(ramps, monkeypatch):
    sides, read_box = [], Selection.read_box

    def watched(self, name, row, box):
        sides.extend(side.stop - side.start for side in box)
        return read_box(self, name, row, box)

    monkeypatch.setattr(Selection, "read_box", watched)
    epoch(RandomPatches(ShardDataset(ramps), 8, augment=Augment(rotate=10)))
    assert 8 < max(sides) <= 14


@pytest.mark.parametrize(
    "augment", [TURN, Augment(scale=(0.4, 0.5), elastic=9), Augment(resized_crop=5)], ids=repr
)
def test_a_foreground_patch_still_holds_its_voxel(ramps, augment):
    patches = RandomPatches(ShardDataset(ramps), 12, 10, foreground=1, augment=augment)
    assert all(batch["mask"].any() for batch in epoch(patches, 1))


def test_a_volume_smaller_than_the_patch_turns_about_its_own_centre(ramps):
    centre = [*(np.array(EXTENT) - 1) / 2, 1]
    for batch in epoch(RandomPatches(ShardDataset(ramps), 48, augment=TURN), 1):
        np.testing.assert_allclose(batch["affine"][0].numpy() @ centre, AFFINE @ centre)


def test_steps_that_are_not_drawn_leave_the_plain_patches(scans):
    volumes = ShardDataset(scans, dtype={"image": torch.float32})
    idle = RandomPatches(volumes, (8, 13, 12), 2, augment=Augment.nnunet(p=0))
    for ours, plain in zip(epoch(idle), epoch(RandomPatches(volumes, (8, 13, 12), 2)), strict=True):
        assert torch.allclose(ours.pop("affine"), plain.pop("affine"))
        assert_same(ours, plain)


def unchanged(sample):
    return sample


KINDS = {
    "volumes": lambda path, **options: ShardDataset(path, augment=RICH, **options),
    "subset": lambda path, **options: Subset(
        ShardDataset(path, augment=RICH, **options), [5, 0, 1, 3]
    ),
    "patches": lambda path, **options: RandomPatches(
        ShardDataset(path), 8, augment=RICH, **options
    ),
    "slices": lambda path, **options: Slices(ShardDataset(path), 2, 1, augment=RICH, **options),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_workers_a_transform_and_a_resume_change_no_value(scans, make):
    size = len(make(scans)) // 2
    loader = ShardLoader(make(scans), size, True, seed=1, num_workers=0)
    batches = iter(loader)
    expected, state = [next(batches)], loader.state_dict()
    expected += batches
    assert not torch.equal(next(iter(loader))["affine"], expected[0]["affine"])
    assert_same(epoch(make(scans), size, num_workers=2), expected)
    assert_same(epoch(make(scans, transform=unchanged), size), expected)
    resumed = ShardLoader(make(scans), size, True, num_workers=0)
    resumed.load_state_dict(state)
    assert_same(list(resumed), expected[1:])


def test_ranks_together_get_the_patches_that_one_would_get(scans):
    patches = KINDS["patches"](scans)
    ranks = [epoch(patches, 1, rank=rank, world_size=2) for rank in range(2)]
    in_turn = [batch for step in zip(*ranks, strict=True) for batch in step]
    assert_same(in_turn, epoch(patches, 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_comes_after_augmentation(scans, dtype):
    wide, cast = (epoch(scans, 3, augment=RICH, dtype=one) for one in ({}, {"image": dtype}))
    assert_same([batch["image"].to(dtype) for batch in wide], [batch["image"] for batch in cast])


def test_a_transform_on_the_volumes_changes_no_patch(scans):
    direct, held = (ShardDataset(scans, transform=one) for one in (None, unchanged))
    assert_same(*(epoch(RandomPatches(volumes, 8, augment=RICH)) for volumes in (direct, held)))


def test_a_sample_is_the_same_whichever_fields_are_asked_for(scans):
    masks = epoch(ShardDataset(scans, fields=["mask"], augment=RICH))
    assert_same([b["mask"] for b in masks], [b["mask"] for b in epoch(scans, augment=RICH)])


def test_compression_and_the_container_change_no_value(tmp_path):
    samples = [scan((40, 36, 34), dtype="int16", seed=n) for n in range(2)]
    epochs = []
    for number, options in enumerate([{}, {"compress": True}, {"to": "hdf5"}]):
        folder = shardloader.convert(samples, tmp_path / str(number), **options).path
        volumes = ShardDataset(folder)
        epochs.append(
            epoch(RandomPatches(volumes, 12, 3, augment=RICH)) + epoch(Slices(volumes), 16)
        )
    for other in epochs[1:]:
        assert_same(other, epochs[0])


def test_the_stock_loader_follows_torchs_generator(scans):
    patches = RandomPatches(ShardDataset(scans), 8, augment=RICH)

    def images(seed):
        torch.manual_seed(seed)
        return torch.cat([batch["image"] for batch in DataLoader(patches, 3, num_workers=2)])

    assert torch.equal(first := images(0), images(0)) and not torch.equal(first, images(1))


def test_as_a_device_transform_it_resumes(scans):
    def loader():
        return ShardLoader(scans, 2, True, seed=1, device="cpu", device_transform=RICH)

    batches = iter(first := loader())
    next(batches)
    (resumed := loader()).load_state_dict(first.state_dict())
    assert_same(list(resumed), list(batches))


@pytest.mark.parametrize("as_tuple", [False, True])
def test_a_device_transform_knows_the_datasets_masks_and_padding(scans, as_tuple):
    options = {"dtype": {"mask": torch.float32}, "pad": {"mask": -1}, "as_tuple": as_tuple}
    volumes = ShardDataset(scans, fields=["image", "mask"], **options)
    (batch,) = epoch(volumes, 6, device_transform=Augment(rotate=30, noise=1))
    assert batch[1 if as_tuple else "mask"].unique().tolist() == [-1, 0, 3, 7]


def test_an_affine_of_integers_is_not_rounded(tmp_path):
    whole, real = (
        write_shards(tmp_path / kind, [{**scan(), "affine": np.diag([1, 2, 3, 1]).astype(kind)}])
        for kind in ("int64", "float64")
    )
    for affines_from in (
        lambda path: epoch(path, augment=TURN),
        lambda path: epoch(path, device_transform=TURN),
        lambda path: epoch(RandomPatches(ShardDataset(path, transform=unchanged), 8, augment=TURN)),
    ):
        found, expected = (affines_from(path)[0]["affine"] for path in (whole, real))
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_picture_padded_with_nan_keeps_its_pixels(tmp_path):
    photos = write_shards(tmp_path / "s", [{"image": np.full((3, 12, 12), 50, np.uint8)}])
    options = {"pad": {"image": float("nan")}, "dtype": {"image": torch.float32}}
    (batch,) = epoch(ShardDataset(photos, augment=Augment(scale=(0.5, 0.5)), **options))
    assert (batch["image"][..., 4:8, 4:8] == 50).all() and batch["image"][..., 0].isnan().all()


@pytest.mark.filterwarnings("ignore:.*only a few whole numbers")
def test_every_stored_type_is_augmented(tmp_path):
    values = np.random.default_rng(0).integers(0, 2, (1, 9, 8, 7))
    sample = {name: values.astype(name) for name in NUMBER_TYPES}
    masks = {f"{name}_mask": sample[name] for name in ("uint8", "uint16", "float32", "int64")}
    (batch,) = epoch(write_shards(tmp_path / "s", [sample | masks]), augment=TURN)
    assert batch["float32"].frac().mean() > 0 and batch["bool"].any()
    for name in set(NUMBER_TYPES) - {"bool"}:
        dtype = torch.complex64 if "complex" in name else torch.float32
        assert torch.allclose(batch[name], batch["float32"].to(dtype), atol=1e-6)
    for name, dtype in zip(
        masks, (torch.uint8, torch.int32, torch.float32, torch.int64), strict=True
    ):
        assert_same(batch[name], batch["bool"].to(dtype))


def test_resized_crops_of_pictures_of_any_size_stack_without_padding(tmp_path):
    photos = [
        {"image": np.full((3, 20 + 9 * n, 30), 10 + n, np.uint8), "label": n} for n in range(4)
    ]
    augment = Augment(resized_crop=16, flip=(1,))
    (batch,) = epoch(write_shards(tmp_path / "s", photos), 4, augment=augment)
    assert list(batch) == ["image", "label"]
    assert_same(
        batch["image"], (10 + batch["label"]).byte()[:, None, None, None].repeat(1, 3, 16, 16)
    )


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda path: ShardDataset(path, augment=unchanged), "as transform="),
        (lambda path: ShardDataset(path, fields=["key"], augment=TURN), "needs an image"),
        (lambda path: Slices(ShardDataset(path), augment=Augment(flip=2)), "Give flip="),
        (lambda path: Slices(ShardDataset(path), augment=Augment(rotate=(0, 0, 9))), "rotate=9"),
        (lambda path: ShardDataset(path, augment=Augment(resized_crop=(4, 4))), "3 spatial axes"),
        (lambda path: GridPatches(ShardDataset(path, augment=TURN), 8), "would bypass"),
        (lambda path: GridPatches(ShardDataset(path), 8, overlap="0.5"), "Give a share"),
    ],
)
def test_an_augment_that_does_not_suit_the_dataset_is_refused_at_once(scans, make, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        make(scans)
