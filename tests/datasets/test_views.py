"""The table, filters, folds, several splits and several folders."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from torch.utils.data import Subset

from shardloader import FormatError, ShardDataset
from shardloader.shards.table import STORED_ROW
from tests.builders import write_format_1, write_shards
from tests.shards.cohorts import cohort, visits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def adni(tmp_path_factory):
    return cohort(tmp_path_factory.mktemp("views") / "adni")


@pytest.fixture(scope="module")
def oasis(tmp_path_factory):
    """Another shape, type and container, and other classes."""
    columns = visits() | {"label": ["MCI", "AD"] * 4 + [None] * 4, "age": list(range(12))}
    del columns["fold"]
    folder = tmp_path_factory.mktemp("views") / "oasis"
    return cohort(folder, columns, ["MCI", "AD"], (1, 6, 3, 4), "float32", container="hdf5")


@pytest.fixture
def train(adni):
    return ShardDataset(adni, split="train")


def keys(dataset):
    """After checking that each sample is the one that its row of the table describes."""
    rows = dataset.table.to_pylist()
    for sample, row in zip(dataset, rows, strict=True):
        assert sample["key"] == row["key"] == f"case{int(sample['image'].max())}"
        if "label" in sample:
            assert dataset.classes[sample["label"]] == row["label"]
    return [row["key"] for row in rows]


def keys_of_rows(*rows):
    return [visits()["key"][row] for row in rows]


def test_the_table_describes_each_sample(train):
    wanted = {name: cells[:8] for name, cells in visits().items() if name != STORED_ROW}
    assert train.table.to_pydict() == wanted
    assert keys(train) == wanted["key"]
    assert list(train[0]) == ["key", "image", "affine", "label", "site", "age"]


@pytest.mark.parametrize(
    ("condition", "values", "rows"),
    [
        (None, {"site": "a"}, [0, 3, 6]),
        (None, {"site": {"a", "c"}, "label": "CN"}, [2, 3, 5, 6]),
        (None, {"label": 0}, [0, 4]),
        (None, {"fold": np.int8(0)}, [0, 1, 4, 5]),
        (None, {"fold": torch.tensor([1.0])}, [2, 3, 6, 7]),
        (None, {"age": [60.5, 65.5]}, [0, 1]),
        (None, {"site": pa.array(["b"])}, [1, 4, 7]),
        (None, {"fold": []}, []),
        ((pc.field("age") > 68) & (pc.field("label") == "CN"), {}, [2, 7]),
        (np.arange(8) > 4, {"site": "a"}, [6]),
        (torch.arange(8) < 2, {}, [0, 1]),
        (pa.array([True, None] * 4), {}, [0, 2, 4, 6]),
    ],
)
def test_where_picks_the_rows_that_match(train, condition, values, rows):
    assert keys(train.where(condition, **values)) == keys_of_rows(*rows)


@pytest.mark.parametrize(
    ("condition", "values", "error", "message"),
    [
        (None, {}, TypeError, "needs a condition"),
        (None, {"sight": "a"}, ValueError, "no column 'sight'.*'site'"),
        (None, {"site": 2}, TypeError, "holds text, such as 'a'"),
        (None, {"age": "60.5"}, TypeError, "holds numbers"),
        ([0, 1] * 4, {}, TypeError, "Subset"),
        ([True], {}, ValueError, "8 samples"),
        (pc.field("sight") == "a", {}, ValueError, "does not fit the columns key"),
    ],
)
def test_where_explains_a_wrong_condition(train, condition, values, error, message):
    with pytest.raises(error, match=message):
        train.where(condition, **values)


def test_where_warns_of_a_value_that_no_sample_has(train):
    with pytest.warns(UserWarning, match=r"site in \['A'\].*'a', 'b', 'c'") as caught:
        assert keys(train.where(site=["A", "b"])) == keys_of_rows(1, 4, 7)
    assert caught[0].filename == __file__


def test_a_view_keeps_the_options_and_leaves_its_parent_alone(adni):
    data = ShardDataset(adni, split="all", fields=["image"], dtype={"image": torch.float16})
    view = pickle.loads(pickle.dumps(data.where(label=None).where(site=["a", "c"])))
    assert view.table["key"].to_pylist() == keys_of_rows(8, 9, 11)
    assert [value.dtype for value in view[0].values()] == [torch.float16]
    assert len(data) == 12


def test_a_fold_validates_once_and_never_trains_on_the_test_split(adni):
    data = ShardDataset(adni, split="all", fields=["key", "image"])
    even, odd = keys_of_rows(0, 1, 4, 5), keys_of_rows(2, 3, 6, 7)
    assert [keys(part) for part in data.fold(0)] == [odd, even]
    assert [keys(part) for part in data.fold(1)] == [even, odd]
    with pytest.raises(ValueError, match=r"folds \[0, 1\]"):
        data.fold(2)
    with pytest.raises(ValueError, match="no folds"):
        ShardDataset(adni, split="test").fold(0)


@pytest.mark.parametrize("split", ["all", ["test", "train"]])
def test_joining_splits_warns_of_the_fields_that_it_drops(adni, tmp_path, split):
    with pytest.warns(UserWarning, match=r"\['label'\]"):
        assert keys(ShardDataset(adni, split=split)) == visits()["key"]
    old = write_shards(tmp_path / "s", {"train": [{"x": 0, "mask": 1}], "test": [{"x": 0}]})
    with pytest.warns(UserWarning, match=r"\['mask'\]"):
        assert ShardDataset(old, split=split).fields == ("x",)


@pytest.mark.parametrize("split", [None, "val", ["train", "val"], []])
def test_a_split_that_is_not_there_is_refused(adni, split):
    with pytest.raises(ValueError, match=r"has the splits 'train' \(8 samples\)"):
        ShardDataset(adni, split=split)


def test_several_folders_match_their_classes_by_name(adni, oasis):
    both = ShardDataset([adni, oasis], split="train")
    assert both.classes == ["AD", "CN", "MCI"]
    assert keys(both) == keys_of_rows(*range(8)) * 2
    assert both.table["label"].to_pylist()[8:] == ["MCI", "AD"] * 4
    assert both.table["dataset"].to_pylist() == ["adni"] * 8 + ["oasis"] * 8
    assert {sample["image"].dtype for sample in both} == {torch.float32}
    assert keys(both.where(dataset="oasis", label="AD")) == keys_of_rows(1, 3, 5, 7)


def test_folders_that_disagree_are_refused(adni, tmp_path):
    ages = write_shards(tmp_path / "ages", {"train": [{"key": "k", "label": 71.5}]})
    with pytest.raises(ValueError, match=r"'label'.*a class in some"):
        ShardDataset([adni, ages], split="train")
    labels = ShardDataset([adni, ages], split="train", fields=["key"]).table["label"]
    assert labels.to_pylist()[-2:] == ["CN", "71.5"]
    with pytest.raises(ValueError, match="twice"):
        ShardDataset([adni, adni], split="train")
    with pytest.raises(ValueError, match="ages has the splits"):
        ShardDataset([adni, ages], split="test")


def test_adding_datasets_warns_only_if_their_classes_differ(train, oasis):
    other = ShardDataset(oasis, split="train")
    for right in (other, Subset(other, [0])):
        with pytest.warns(UserWarning, match=r"\['AD', 'CN'\] and \['MCI', 'AD'\]"):
            train + right
    assert len(train + train.where(site="a")) == 11


def test_a_folder_without_folds_is_not_left_out_in_silence(adni, oasis):
    with pytest.warns(UserWarning, match=r"\['oasis'\] have no folds"):
        train, val = ShardDataset([adni, oasis], split="train").fold(0)
    assert len(train) + len(val) == 8


def test_a_replaced_folder_of_version_1_is_never_filtered_by_its_old_table(tmp_path):
    data = ShardDataset(write_format_1(tmp_path / "s", [{"x": 0}, {"x": 1}]))
    assert len(data.where(x=1)) == 1
    for path in write_format_1(tmp_path / "new", [{"x": 1}, {"x": 0}]).iterdir():
        path.replace(tmp_path / "s" / path.name)
    with pytest.raises(FormatError, match="was updated"):
        data.where(x=1)
