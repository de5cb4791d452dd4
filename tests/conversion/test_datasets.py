import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from shardloader import ShardDataset, ShardLoaderError, SourceError, convert
from shardloader.schema import FOREGROUND
from tests.conversion.trees import contents, file_names, stored


class Squares:
    classes = ("even", "odd")

    def __init__(self, length=20, bad=()):
        self.length, self.bad = length, bad

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("the disk hiccuped")
        return {"x": np.full(100, index**2, np.int32), "name": f"n{index}", "label": index % 2}


def names(folder, split="all"):
    return [sample["name"] for sample in stored(folder, split)]


@pytest.mark.parametrize("to", ["arrow", "hdf5"])
@pytest.mark.parametrize("streamed", [False, True])
def test_samples_are_stored_in_order_with_exactly_their_fields(tmp_path, to, streamed):
    source = (Squares()[index] for index in range(20)) if streamed else Squares()
    summary = convert(source, tmp_path / "out", to, shard_size=2100)
    assert (list(summary.fields), summary.shards) == (["x", "name", "label"], 4)
    assert [sample["x"][0] for sample in stored(summary)] == [index**2 for index in range(20)]


def test_workers_give_the_same_bytes_as_this_process(tmp_path):
    samples = [Squares()[index] for index in range(20)]
    here, there = (convert(samples, tmp_path / str(n), jobs=n, shard_size=2100) for n in (1, 2))
    assert contents(here.path) == contents(there.path)


def test_a_late_sample_widens_every_shard(tmp_path):
    values = [np.uint8([1, 2]), np.uint8([3, 4]), np.float32([0.5])]
    summary = convert(({"x": value} for value in values), tmp_path / "out", shard_size=1)
    assert str(summary.fields["x"]) == "float32 (<=2)"
    assert [sample["x"].tolist() for sample in stored(summary)] == [[1, 2], [3, 4], [0.5]]


def test_torch_datasets_of_pairs_and_iterable_datasets_work(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return 1

        def __iter__(self):
            yield {"mask": torch.tensor([[[0, 2], [1, 0]]])}

    pairs = torch.utils.data.TensorDataset(torch.eye(3), torch.arange(3))
    assert_array_equal(stored(convert(pairs, tmp_path / "pairs"))[2]["image"], [0, 0, 1])
    (sample,) = stored(convert(Stream(), tmp_path / "stream"))
    assert sample[FOREGROUND].tolist() == [[1, 2], [2, 1]]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("shape", [(1, 2, 2), (2, 2)])
def test_float_masks_are_indexed_and_stored_as_they_are(tmp_path, dtype, shape):
    masks = np.array([[0, 2, 1, 0], [0.1, np.nan, np.inf, 0.9]], dtype).reshape(2, *shape)
    samples = [{"image": np.ones((1, 2, 2)), "mask": mask} for mask in masks]
    whole, soft = stored(convert(samples, tmp_path / "out"))
    assert (whole[FOREGROUND].tolist(), soft[FOREGROUND].tolist()) == ([[1, 2], [2, 1]], [[1, 3]])
    assert_array_equal(soft["mask"], masks[1])


def test_masks_may_have_a_channel_for_each_instance(tmp_path):
    masks = [np.ones((count, 1, 2), np.uint8) for count in (1, 2, 0)]
    samples = [{"image": np.ones((3, 1, 2)), "mask": mask} for mask in masks]
    for sample, mask in zip(stored(convert(samples, tmp_path / "out")), masks, strict=True):
        assert_array_equal(sample["mask"], mask)
        assert len(sample[FOREGROUND]) == mask.size


def test_splits_come_from_a_dict_or_from_shares(tmp_path):
    given = convert({"train": Squares(3), "val": iter([Squares()[9]])}, tmp_path / "given")
    assert (given.splits, given.classes) == ({"train": 3, "val": 1}, ["even", "odd"])
    drawn = convert(Squares(), tmp_path / "drawn", split="train=0.75,val=0.25")
    assert drawn.splits == {"train": 15, "val": 5}
    assert sorted(names(drawn)) == sorted(f"n{index}" for index in range(20))


def test_a_datasets_exception_is_named_and_chained_or_skipped(tmp_path):
    with pytest.raises(SourceError, match="Sample 3 raised OSError: the disk hiccuped") as error:
        convert(Squares(5, bad=[3]), tmp_path / "out")
    assert isinstance(error.value.__cause__, OSError)
    summary = convert(Squares(5, bad=[0, 3]), tmp_path / "out", on_error="skip")
    assert names(summary) == ["n1", "n2", "n4"]
    assert [key for key, _ in summary.skipped] == ["0", "3"]


@pytest.mark.parametrize("wrap", [list, iter])
@pytest.mark.parametrize("shard_size", [1, None])
@pytest.mark.parametrize("odd", [{"y": 1}, {"x": None}, {"x": "text"}, 7])
def test_a_sample_that_cannot_join_the_others_is_named_or_skipped(tmp_path, wrap, shard_size, odd):
    samples = [{"x": 1}, odd, {"x": 2}]
    with pytest.raises(SourceError, match="Sample 1: "):
        convert(wrap(samples), tmp_path / "failed", shard_size=shard_size)
    summary = convert(wrap(samples), tmp_path / "out", shard_size=shard_size, on_error="skip")
    assert stored(summary) == [{"x": 1}, {"x": 2}]


def test_an_iterables_own_exception_arrives_unchanged_and_a_rerun_starts_afresh(tmp_path):
    def failing():
        yield from ({"x": index} for index in range(5))
        raise FileNotFoundError("mine")

    with pytest.raises(FileNotFoundError, match="mine"):
        convert(failing(), tmp_path / "out", shard_size=1)
    convert(iter([{"x": 9}]), tmp_path / "out")
    assert file_names(tmp_path / "out") == ["manifest.json", "shard-00000.arrow", "table.feather"]


def test_a_dataset_is_never_assumed_unchanged(tmp_path):
    convert(Squares(2), tmp_path / "out")
    with pytest.raises(ShardLoaderError, match="--overwrite"):
        convert(Squares(2), tmp_path / "out")
    assert convert(Squares(3), tmp_path / "out", overwrite=True).samples == 3


def test_datasets_are_preprocessed_and_transformed(tmp_path):
    samples = [{"image": torch.ones(1, 4, 4, 4), "affine": torch.eye(4)}]
    summary = convert(
        samples, tmp_path / "out", size=2, transform=lambda s: {"n": s["image"].sum()}
    )
    assert stored(summary) == [{"n": 8}]


@pytest.mark.parametrize("source", [[], iter(())])
def test_an_empty_source_is_an_error(tmp_path, source):
    with pytest.raises(SourceError, match="no samples"):
        convert(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_options_that_would_be_ignored_are_refused(tmp_path):
    with pytest.raises(ValueError, match="labels can be used only"):
        convert(Squares(), tmp_path / "out", labels="table.csv")
    with pytest.raises(ValueError, match="no field 'site' to split by"):
        convert(iter([{"x": 1}]), tmp_path / "out", split="a=1", stratify="site")
    with pytest.raises(TypeError, match="not int"):
        convert({"x": 1}, tmp_path / "out")


@pytest.mark.parametrize(
    "labels", [["odd", "other" * 500], [-1, 1], [True, False], np.float16([0.5, 1]), [[1], [0, 1]]]
)
def test_labels_come_back_as_they_were_given_whatever_the_classes(tmp_path, labels):
    class Labelled(list):
        classes = ("even", "odd")

    made = convert(Labelled({"x": 0, "label": label} for label in labels), tmp_path / "out")
    for sample, label in zip(stored(made), labels, strict=True):
        assert_array_equal(sample["label"], label, strict=True)


@pytest.mark.parametrize("shard_size", [100, "1MB"])
@pytest.mark.parametrize("labels", [[1, 2, [3, 4], 5, 6], [[3, 4], 5, [6, 7, 8]]])
def test_a_label_may_be_a_number_in_some_samples_and_an_array_in_others(
    tmp_path, labels, shard_size
):
    samples = [{"image": np.ones(20, "f4"), "label": label} for label in labels]
    dataset = ShardDataset(convert(samples, tmp_path / "s", shard_size=shard_size))
    assert [sample["label"].tolist() for sample in dataset] == labels
