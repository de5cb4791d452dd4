from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import shardloader
from shardloader import GridPatches, RandomPatches, ShardDataset, ShardLoader
from tests.builders import assert_same

AFFINE = np.array([[0, -2, 0, 9], [1.5, 0, 0.2, -4], [0, 0, 3, 1], [0, 0, 0, 1]])
EXTENTS = [(20, 18, 16), (9, 30, 5), (16, 16, 16), (25, 7, 12)]


def volume(index):
    extent = EXTENTS[index]
    mask = np.zeros((1, *extent), np.uint8)
    if index != 3:
        mask[0, :2, :3, :2], mask[0, -1, -1, -1] = 1, 2
    image = np.random.default_rng(index).integers(1, 999, (2, *extent)).astype(np.int16)
    return {"key": str(index), "image": image, "affine": AFFINE, "mask": mask, "label": index}


@pytest.fixture(scope="module", params=["arrow", "hdf5"])
def folder(request, tmp_path_factory):
    output = tmp_path_factory.mktemp("patches") / "s"
    shardloader.convert([volume(i) for i in range(4)], output, to=request.param)
    return output


def unchanged(sample):
    return sample


def flip(sample):
    return {**sample, "image": sample["image"].flip(1), "mask": sample["mask"].flip(1)}


def places(batches):
    return [(k, *o) for b in batches for k, o in zip(b["key"], b["origin"].tolist(), strict=True)]


def expected_patch(array, origin, size):
    padded = np.pad(array, [(0, 0), *((0, width) for width in size)])
    return padded[(..., *(slice(o, o + w) for o, w in zip(origin, size, strict=True)))]


@pytest.mark.parametrize("kind", [RandomPatches, GridPatches])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_patch_is_the_same_box_of_each_field_and_its_affine_places_it(folder, kind, workers):
    size = (8, 10, 6)
    patches = kind(ShardDataset(folder), size, *([9, 0.5] if kind is RandomPatches else []))
    count = 0
    for batch in ShardLoader(patches, 3, True, num_workers=workers):
        for row, (key, *origin) in enumerate(places([batch])):
            source, count = volume(int(key)), count + 1
            room = np.maximum(np.subtract(EXTENTS[int(key)], size), 0)
            assert min(origin) >= 0 and (origin <= room).all()
            for name in ("image", "mask"):
                assert np.array_equal(batch[name][row], expected_patch(source[name], origin, size))
            assert np.allclose(
                batch["affine"][row].numpy() @ [1, 2, 3, 1],
                AFFINE @ [*np.add(origin, [1, 2, 3]), 1],
            )
            assert batch["label"][row] == int(key)
    assert count == len(patches)


@pytest.mark.parametrize("overlap", [0, 0.25, 0.9])
def test_a_grid_covers_every_voxel_volume_after_volume(folder, overlap):
    patches = GridPatches(Subset(ShardDataset(folder), [3, 0]), 8, overlap)
    found = places(ShardLoader(patches, 64, num_workers=0))
    assert [key for key, *_ in found] == sorted((key for key, *_ in found), reverse=True)
    assert len(set(found)) == len(found)
    covered = {key: np.zeros(EXTENTS[int(key)], bool) for key in "30"}
    for key, x, y, z in found:
        covered[key][x : x + 8, y : y + 8, z : z + 8] = True
    assert all(part.all() for part in covered.values())


def test_foreground_picks_classes_evenly_and_its_share_of_patches(folder):
    def centres(index, share):
        patches = RandomPatches(Subset(ShardDataset(folder), [index]), 1, 1500, share)
        return torch.cat([b["mask"].flatten() for b in ShardLoader(patches, 500, seed=0)])

    assert centres(0, 1.0).bincount().tolist() == pytest.approx([0, 750, 750], abs=70)
    assert (centres(0, 0.33) > 0).float().mean().item() == pytest.approx(0.33, abs=0.04)
    assert not centres(3, 1.0).any()


def test_positions_repeat_differ_by_epoch_split_and_resume(folder):
    def loader(batch_size, transform=None, **options):
        patches = RandomPatches(ShardDataset(folder), 4, 6, 0.3, transform=transform)
        return ShardLoader(patches, batch_size, True, seed=1, **{"num_workers": 0, **options})

    first = loader(4)
    epoch = places(first)
    assert epoch == places(loader(5, unchanged, num_workers=2))
    assert len(set(epoch) & set(places(first))) < 8
    halves = [places(loader(2, rank=rank, world_size=2)) for rank in range(2)]
    assert sorted(halves[0] + halves[1]) == sorted(epoch)
    stopped, resumed = loader(4), loader(3)
    list(islice(stopped, 2))
    resumed.load_state_dict(stopped.state_dict())
    assert places(resumed) == epoch[8:]


def test_patches_work_under_the_stock_loader(folder):
    patches = GridPatches(ShardDataset(folder, dtype={"image": torch.float32}), 12)
    assert_same(
        *(
            [dict(sorted(b.items())) for b in loader]
            for loader in (
                ShardLoader(patches, 4, num_workers=0),
                DataLoader(patches, 4, collate_fn=patches.collate),
            )
        )
    )
    random = RandomPatches(ShardDataset(folder, fields=["image", "mask"], as_tuple=True), 4)
    assert len({random[0][0].sum().item() for _ in range(5)}) > 1


def test_the_volumes_own_transform_runs_before_the_cut(folder):
    patches = RandomPatches(Subset(ShardDataset(folder, transform=flip), [0]), 3, 8, foreground=1)
    for patch in (patches[index] for index in range(8)):
        assert patch["mask"].any()
        expected = expected_patch(volume(0)["image"][:, ::-1], patch["origin"].tolist(), [3] * 3)
        assert np.array_equal(patch["image"], expected)


def test_fields_that_the_volumes_transform_adds_are_cut_too(folder):
    affine = torch.eye(4)

    def rename(sample):
        return {"x": sample["image"], "mask": sample["mask"], "affine": affine}

    patch = GridPatches(ShardDataset(folder, transform=rename), 4)[7]
    assert (patch["x"].shape, patch["mask"].shape) == ((2, 4, 4, 4), (1, 4, 4, 4))
    assert patch["affine"][:3, 3].tolist() == patch["origin"].tolist() != [0, 0, 0]
    assert torch.equal(affine, torch.eye(4))


def test_pictures_give_2d_patches(tmp_path):
    picture = np.arange(3 * 9 * 7, dtype=np.uint8).reshape(3, 9, 7)
    shardloader.convert([{"image": picture, "mask": picture[:1] // 50}], tmp_path / "s", to="arrow")
    patch = RandomPatches(ShardDataset(tmp_path / "s"), (4, 8), foreground=1)[0]
    assert np.array_equal(patch["image"], expected_patch(picture, patch["origin"].tolist(), (4, 8)))
    assert patch["mask"].any()


def test_npy_files_have_no_channel_axis_to_respect(tmp_path):
    (tmp_path / "npy").mkdir()
    for depth in (5, 7):
        np.save(tmp_path / "npy" / f"{depth}.npy", np.ones((depth, 6, 6)))
    dataset = ShardDataset(shardloader.convert(tmp_path / "npy", tmp_path / "s"))
    assert next(iter(ShardLoader(dataset, 2)))["image"].shape == (2, 7, 6, 6)
    assert RandomPatches(dataset, 4)[0]["image"].shape == (4, 4, 4)


def test_bad_requests_are_refused(folder, shards, tmp_path):
    dataset = ShardDataset(folder)
    for size in ((8, 8), (1, 8, 8, 8), 0):
        with pytest.raises(ValueError, match="3 spatial axes"):
            RandomPatches(dataset, size)
    with pytest.raises(ValueError, match="needs a field 'mask'"):
        RandomPatches(ShardDataset(shards), 8, foreground=0.5)
    with pytest.raises(TypeError, match="bypass Own"):
        GridPatches(type("Own", (ShardDataset,), {"__getitem__": print})(folder), 8)
    with pytest.raises(ValueError, match="overlap is 1"):
        GridPatches(dataset, 8, overlap=1)
    shardloader.convert([{**volume(0), "mask": volume(2)["mask"]}], tmp_path / "s", to="arrow")
    with pytest.raises(ValueError, match="one grid"):
        RandomPatches(ShardDataset(tmp_path / "s"), 4)[0]


def test_a_field_that_only_one_split_has_is_cut_too(tmp_path):
    for name, depth in {"train/a": 6, "train/b": 9, "test/c": 12}.items():
        image = np.arange(depth * 64, dtype=np.float32).reshape(depth, 8, 8)
        more = {"distance": -image, "boxes": np.ones((depth, 2, 3))} if "train" in name else {}
        (path := tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, image=image, **more)
    shardloader.convert(tmp_path / "tree", tmp_path / "s")
    patch = RandomPatches(ShardDataset(tmp_path / "s", split="train"), 4)[1]
    assert patch["image"].shape == (4, 4, 4)
    assert patch["distance"].equal(-patch["image"])
    assert patch["boxes"].shape == (9, 2, 3)


def test_foreground_asks_for_the_mask_that_a_transform_never_saw(folder):
    dataset = ShardDataset(folder, fields=["image"], transform=unchanged)
    with pytest.raises(ValueError, match="Keep it in fields="):
        RandomPatches(dataset, 8, foreground=1)[0]


def test_none_takes_a_whole_axis_and_overlap_goes_by_axis(folder):
    dataset = Subset(ShardDataset(folder), [0])
    patch = RandomPatches(dataset, (None, None, 1))[0]
    assert patch["image"].shape == (2, 25, 30, 1)
    assert np.array_equal(
        patch["image"][:, :20, :18, 0], volume(0)["image"][..., patch["origin"][2]]
    )
    grid = GridPatches(dataset, (10, None, 8), overlap=(0, 0, 0.5))
    origins = [patch["origin"].tolist() for patch in grid]
    assert origins == [[x, 0, z] for x in (0, 10) for z in (0, 4, 8)]
    with pytest.raises(ValueError, match="each of the 3 axes"):
        GridPatches(dataset, 8, overlap=(0, 0.5))


def test_a_state_warns_when_it_meets_other_patch_settings(folder):
    loader = ShardLoader(patches := RandomPatches(ShardDataset(folder), 4), num_workers=0)
    next(iter(loader))
    state, patches.size = loader.state_dict(), 5
    with pytest.warns(UserWarning, match=r"saved with size \(4, 4, 4\)"):
        loader.load_state_dict(state)
