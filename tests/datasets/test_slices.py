import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from shardloader import Augment, ShardDataset, ShardLoader, Slices, Stitcher
from shardloader.kernels import compiling
from shardloader.sampling.groups import GroupedOrder
from shardloader.shards.reader import Selection
from tests.augmentation.scans import scan, world
from tests.builders import assert_same, write_shards

SHAPES = [(9, 19, 41), (9, 19, 5), (9, 19, 24)]
VOLUMES = {f"c{n}": scan(shape, dtype="int16", seed=n) for n, shape in enumerate(SHAPES)}


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    samples = [{"key": key, **volume, "label": 7} for key, volume in VOLUMES.items()]
    return ShardDataset(write_shards(tmp_path_factory.mktemp("slices") / "shards", samples))


def expected(key, number, axis, context):
    volume = VOLUMES[key]
    around = volume["image"].take(
        range(number - context, number + context + 1), 1 + axis, mode="clip"
    )
    mask = volume["mask"].take(number, 1 + axis)
    return np.moveaxis(around, 1 + axis, 1).reshape(-1, *mask.shape[1:]), mask


@pytest.mark.parametrize("context", [0, 2])
@pytest.mark.parametrize(("axis", "numba"), [(0, True), (1, True), (2, True), (2, False)])
def test_a_shuffled_pass_gives_every_slice_once(volumes, axis, context, numba, monkeypatch):
    if not numba:
        monkeypatch.setattr(compiling, "has_numba", lambda: False)
    seen = []
    for batch in ShardLoader(Slices(volumes, axis, context), 12, True, seed=0, num_workers=0):
        assert ("image_shape" in batch) == (axis != 2) and (batch["label"] == 7).all()
        for row, place in enumerate(zip(batch["key"], batch["slice"].tolist(), strict=True)):
            seen.append(place)
            for name, array in zip(("image", "mask"), expected(*place, axis, context), strict=True):
                assert_same(batch[name][row, :, :, : array.shape[2]].numpy(), array)
    everything = [(f"c{n}", s) for n, shape in enumerate(SHAPES) for s in range(shape[axis])]
    assert sorted(seen) == everything != seen


@pytest.mark.parametrize("axis", range(3))
def test_the_affine_places_a_slice_in_the_world(volumes, axis):
    sample = Slices(Subset(volumes, [2]), axis)[3]
    positions = world(VOLUMES["c2"]["affine"], SHAPES[2]).take(3, 1 + axis)
    np.testing.assert_allclose(world(sample["affine"], sample["mask"].shape[1:]), positions)


def test_ranks_share_the_slices_out(volumes):
    options = {"seed": 0, "world_size": 2, "num_workers": 0}
    loaders = [ShardLoader(Slices(volumes), 6, True, rank=rank, **options) for rank in range(2)]
    batches = [batch for loader in loaders for batch in loader]
    seen = [place for b in batches for place in zip(b["key"], b["slice"].tolist(), strict=True)]
    assert len(seen) == len(set(seen)) == 70


def test_weights_choose_among_a_subset_of_the_slices(volumes):
    some = Subset(Slices(volumes), [0, 43, 69])
    (batch,) = ShardLoader(some, 3, True, weights=[0, 1, 0], seed=0, num_workers=0)
    assert batch["key"] == ["c1"] * 3 and batch["slice"].tolist() == [2] * 3


def test_axial_slices_share_their_reads_unless_asked_not_to(volumes, monkeypatch):
    reads, read_box = [], Selection.read_box

    def counted(self, name, row, box):
        reads.append(name)
        return read_box(self, name, row, box)

    monkeypatch.setattr(Selection, "read_box", counted)
    counts = []
    for per_read in (None, 1):
        slices = Slices(volumes, per_read=per_read)
        for _ in ShardLoader(
            slices, 16, sampler=slices.snapshot().shuffled(np.arange(70), 0), num_workers=0
        ):
            pass
        counts.append(reads.count("image") - sum(counts))
    assert counts[0] <= 8 and counts[1] > 30


@pytest.mark.parametrize("counts", [[1], [3, 0, 2], [16] * 4, list(range(5, 60))])
def test_the_grouped_order_is_a_permutation_however_it_is_asked_for(counts):
    order, positions = GroupedOrder(np.array(counts), 4, at_once=8), np.arange(sum(counts))
    whole = order.indices(positions, 5)
    assert sorted(whole) == list(positions)
    order.indices(positions, 6)
    assert list(order.indices(positions[::-3], 5)) == list(whole[::-3])


def test_a_shuffled_loader_keeps_axial_neighbours_together(volumes):
    (batch,) = ShardLoader(Slices(volumes), 70, True, seed=0, num_workers=0)
    assert 60 <= (batch["slice"].diff() == 1).sum() < 69


def test_the_grouped_order_mixes_a_few_volumes_at_a_time_and_differs_by_key():
    order = GroupedOrder(np.full(64, 40), 4, at_once=8)
    first, second = (order.indices(np.arange(320), key) // 40 for key in (1, 2))
    assert len(set(first)) <= 9 and len(set(first[:40])) >= 5 and set(first) != set(second)


def test_neighbours_are_augmented_as_one_image(tmp_path):
    image = np.repeat(scan((12, 12, 1))["image"][:1], 2, 0).repeat(3, 3)
    augment = Augment(rotate=30, brightness=0.3, gamma=0.3)
    shards = write_shards(tmp_path / "s", [{"image": image}])
    channels = Slices(ShardDataset(shards), context=1, augment=augment)[1]["image"]
    assert torch.equal(channels[0], channels[2]) and torch.equal(channels[3], channels[5])
    assert not torch.equal(channels[0], channels[3])


@pytest.mark.parametrize("axis", range(3))
def test_the_stitcher_rebuilds_the_volumes(volumes, axis):
    slices, rebuilt = Slices(volumes, axis, context=1), {}
    stitcher = Stitcher(slices)
    for batch in ShardLoader(slices, 8, num_workers=0):
        rebuilt.update(stitcher.add(batch, batch["image"][:, 1::3].float()))
    assert not stitcher.pending
    assert_same(
        rebuilt, {key: torch.from_numpy(one["image"]).float() for key, one in VOLUMES.items()}
    )


def test_the_stitcher_refuses_slices_that_it_cannot_place(volumes):
    stitcher, batch = Stitcher(Slices(volumes)), next(iter(ShardLoader(Slices(volumes), 2)))
    with pytest.raises(ValueError, match="shape"):
        stitcher.add(batch, torch.ones(2, 1, 9, 18))
    stitcher.add(batch, torch.ones(2, 1, 9, 19))
    with pytest.raises(ValueError, match="added before"):
        stitcher.add(batch, torch.ones(2, 1, 9, 19))
    with pytest.raises(ValueError, match="augment"):
        Stitcher(Slices(volumes, augment=Augment(flip=0)))


@pytest.mark.parametrize("options", [{"axis": 3}, {"axis": "z"}, {"context": -1}, {"per_read": 0}])
def test_wrong_arguments_are_refused(volumes, options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} is .* from . to"):
        Slices(volumes, **options)


def test_pictures_and_transformed_volumes_are_refused(volumes, tmp_path):
    with pytest.raises(ValueError, match="3D volumes"):
        Slices(ShardDataset(write_shards(tmp_path / "s", [{"image": np.ones((3, 4, 4))}])))
    with pytest.raises(ValueError, match="Give it to Slices"):
        Slices(ShardDataset(volumes.path, transform=dict))
