import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from shardloader import ShardDataset, ShardLoader
from tests.builders import assert_same, checked_labels, write_shards


@pytest.fixture(scope="module", params=["arrow", "hdf5"])
def ragged(request, tmp_path_factory):
    rng = np.random.default_rng(0)
    samples = [
        {
            "key": f"k{i}",
            "image": rng.integers(1, 60_000, (2, 3 + i % 3, 5 - i % 2)).astype(np.uint16),
            "mask": np.ones((1, 3 + i % 3, 5 - i % 2), np.uint8),
            "wide": np.uint32(2**32 - 1 - i),
            "flag": i % 2 == 0,
            "wave": np.full(3, i + 1j, np.complex64),
        }
        for i in range(10)
    ]
    folder = write_shards(tmp_path_factory.mktemp("r") / "s", samples, request.param, per_shard=4)
    return folder, samples


def unchanged(sample):
    return sample


def double_in_place(sample):
    sample["image"] *= 2
    return sample


def test_samples_are_writable_tensors_that_torch_can_compute_on(ragged):
    folder, samples = ragged
    sample = ShardDataset(folder)[-1]
    assert list(sample) == list(samples[-1])
    assert (sample["image"].dtype, sample["wide"].dtype) == (torch.int32, torch.int64)
    assert sample["wide"] == 2**32 - 10
    assert np.array_equal(sample["image"].add_(1), samples[-1]["image"] + 1)
    assert len(list(ShardDataset(folder))) == 10


def test_varying_shapes_are_padded_at_the_far_end(ragged):
    folder, samples = ragged
    batch = next(iter(ShardLoader(folder, 3, pad={"mask": 255})))
    assert batch["image_shape"].tolist() == [[2, 3, 5], [2, 4, 4], [2, 5, 5]]
    for name, value in (("image", 0), ("mask", 255)):
        expected = np.pad(samples[1][name], [(0, 0), (0, 1), (0, 1)], constant_values=value)
        assert np.array_equal(batch[name][1], expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"transform": unchanged},
        {"fields": ["flag", "image"], "as_tuple": True},
        {
            "dtype": {"image": torch.bfloat16, "flag": torch.float32, "mask": torch.int64},
            "pad": {"mask": -1},
        },
    ],
)
@pytest.mark.parametrize("workers", [0, 2])
def test_the_loader_agrees_with_the_stock_loader_and_collate(ragged, options, workers):
    dataset = ShardDataset(ragged[0], **options)
    subset = Subset(Subset(dataset, [9, 1, 4, -2, 0, 3]), [5, 4, 3, 2, 1])
    stock = DataLoader(subset, 3, collate_fn=dataset.collate)
    assert_same(list(ShardLoader(subset, 3, num_workers=workers)), list(stock))


@pytest.mark.parametrize("transform", [None, unchanged])
def test_pad_false_makes_a_mismatch_an_error_that_names_the_samples(ragged, transform):
    with pytest.raises(ValueError, match=r"(?s)'image' has the shapes.*pad=False.*'k0', 'k1'"):
        next(iter(ShardLoader(ragged[0], 2, num_workers=0, pad=False, transform=transform)))


def test_channels_are_never_padded_but_sequences_are(tmp_path):
    samples = [{"image": np.ones((n, 2, 2)), "tokens": np.ones(n)} for n in (1, 3)]
    folder = write_shards(tmp_path / "s", samples)
    with pytest.raises(ValueError, match="channel counts"):
        next(iter(ShardLoader(folder, 2)))
    (batch,) = ShardLoader(folder, 2, fields=["tokens"])
    assert batch["tokens"].tolist() == [[1, 0, 0], [1, 1, 1]]


def test_a_transform_in_place_harms_neither_shards_nor_later_epochs(shards):
    loader = ShardLoader(shards, 4, num_workers=1, transform=double_in_place)
    for _ in range(2):
        assert torch.cat([batch["image"][:, 0] for batch in loader]).tolist() == [*range(0, 80, 2)]
    assert checked_labels(ShardLoader(shards, 4, num_workers=0)) == [*range(40)]


def test_a_subclass_that_overrides_getitem_is_obeyed(shards):
    class Shifted(ShardDataset):
        def __getitem__(self, index):
            return {"label": super().__getitem__(index)["label"] + 100}

    assert next(iter(ShardLoader(Shifted(shards), 2, num_workers=0)))["label"].tolist() == [
        100,
        101,
    ]


def test_a_subclass_that_overrides_collate_is_obeyed(shards):
    class Counting(ShardDataset):
        def collate(self, samples):
            return len(samples)

    dataset = Counting(shards)
    assert next(iter(ShardLoader(dataset, 3, num_workers=0, collate_fn=dataset.collate))) == 3


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subset_or_transform_changed_between_passes_is_seen(shards, workers):
    subset = Subset(ShardDataset(shards), [0, 1])
    loader = ShardLoader(subset, 2, num_workers=workers)
    assert checked_labels(loader) == [0, 1]
    subset.indices[:] = [7, 9]
    assert checked_labels(loader) == [7, 9]
    subset.dataset.transform = double_in_place
    assert next(iter(loader))["image"][:, 0].tolist() == [14, 18]


def test_a_cast_is_never_dropped_silently(shards):
    dataset = ShardDataset(shards, transform=lambda s: (s["image"],), dtype={"image": torch.half})
    with pytest.raises(TypeError, match="must return a dict"):
        dataset[0]


def test_several_splits_must_be_chosen_from(tmp_path):
    splits = {"train": [{"x": 1, "mask": 1}] * 3, "test": [{"x": 2}] * 2}
    folder = write_shards(tmp_path / "s", splits)
    for split in (None, "val"):
        with pytest.raises(ValueError, match=r"'train' \(3 samples\), 'test' \(2 samples\)"):
            ShardDataset(folder, split=split)
    assert ShardDataset(folder, split="train").fields == ("x", "mask")
    assert [dict(s) for s in ShardDataset(folder, split="all")] == [{"x": 1}] * 3 + [{"x": 2}] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["imag"]}, "fields names 'imag'.*offers only"),
        ({"dtype": {"key": torch.float32}}, "dtype names 'key'"),
        ({"dtype": torch.float32}, "by field"),
        ({"dtype": {"image": "float32"}}, "torch.float32"),
        ({"pad": {"mask": -1}}, "uint8 cannot hold"),
    ],
)
def test_wrong_options_are_refused_at_once(ragged, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ShardDataset(ragged[0], **options)


@pytest.mark.parametrize("index", [40, -41])
def test_a_samplers_index_out_of_range_is_an_error_and_no_stray_read(shards, index):
    with pytest.raises(IndexError, match=f"{index} is out of range for 40"):
        list(ShardLoader(shards, 2, sampler=[0, index], num_workers=0))
