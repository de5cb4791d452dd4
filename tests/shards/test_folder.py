"""Folders of both versions behind one interface, and the table's fields beside the shards'."""

import dataclasses
import pickle
import sys
from pathlib import Path

import numpy as np
import polars
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardloader import FormatError
from shardloader.shards.folder import ShardFolder
from shardloader.shards.manifest import Manifest
from shardloader.shards.rows import rows_where
from shardloader.shards.table import STORED_ROW, write_table
from tests.builders import write_shards
from tests.shards.cohorts import cohort, visits, with_table


@pytest.fixture
def path(tmp_path):
    return cohort(tmp_path / "cohort")


def everything(reader):
    return reader.select(np.arange(len(reader)))


def numbers_in(reader):
    """Each sample's number, after checking that voxels, fields and table agree on it."""
    samples = everything(reader)
    numbers = samples.gather("image")[:, 0, 0, 0, 0].tolist()
    assert samples.texts("key") == [f"case{number}" for number in numbers]
    assert samples.texts("key") == reader.table()["key"].to_pylist()
    assert samples.gather("age").tolist() == [60.5 + number for number in numbers]
    return numbers


def test_samples_come_in_the_tables_order(path):
    folder = ShardFolder(path)
    assert folder.manifest.splits == {"train": 8, "test": 4}
    assert numbers_in(folder.reader()) == visits()[STORED_ROW]
    assert numbers_in(folder.reader(["test"])) == visits()[STORED_ROW][8:]
    assert everything(folder.reader(["train"])).gather("label").tolist() == [0, 1, 1, 1] * 2


def test_any_subset_reads_its_own_samples_also_after_pickling(path):
    whole = ShardFolder(path).reader()

    @settings(max_examples=30)
    @given(st.lists(st.booleans(), min_size=12, max_size=12).filter(any))
    def check(chosen):
        subset = whole.subset(np.array(chosen))
        wanted = np.array(visits()[STORED_ROW])[chosen].tolist()
        assert numbers_in(subset) == numbers_in(pickle.loads(pickle.dumps(subset))) == wanted

    check()


def test_rows_pickle_as_one_bit_each():
    chosen = np.random.default_rng(0).random(100_003) < 0.7
    chosen[1000:2000] = False
    pickled = pickle.dumps(rows_where(chosen))
    assert len(pickled) < len(chosen) // 7
    rows = pickle.loads(pickled)
    assert np.array_equal(rows.take(np.arange(len(rows))), np.flatnonzero(chosen))


def test_a_pickled_reader_carries_no_rows(tmp_path):
    path = write_shards(tmp_path / "s", [{"x": 0}] * 2000, per_shard=2000)
    folder = ShardFolder(with_table(path, {"key": [f"{n:050}" for n in range(2000)]}, ["key"]))
    reader = folder.reader()
    assert reader.value("key", -1) == reader.table()["key"][-1].as_py()
    assert len(pickle.dumps(reader)) < 4000


def test_a_view_has_the_fields_that_all_its_rows_have(path):
    folder = ShardFolder(path)
    assert "label" in folder.reader(["train"]).fields
    assert "label" not in folder.reader(["test"]).fields
    assert "label" not in folder.reader().fields


@pytest.mark.parametrize(
    "values",
    [
        np.array([True, False, True, True, False, False, True, False, True]),
        np.arange(27).reshape(9, 3) % 2 == 0,
        np.arange(9, dtype=np.uint8),
        np.arange(9, dtype=np.float16),
        np.array([[np.nan, row] for row in range(9)], np.float32),
    ],
)
def test_numbers_in_the_table_keep_their_type_and_shape(tmp_path, values):
    column = pa.array(values.reshape(-1))
    if values.ndim == 2:
        column = pa.FixedSizeListArray.from_arrays(column, values.shape[1])
    path = with_table(
        write_shards(tmp_path / "s", [{"x": 0}] * 8), {"label": column[1:]}, ["label"]
    )
    samples = ShardFolder(path).reader().select(np.array([7, 0, 3]))
    wanted = values[1:][[7, 0, 3]]
    np.testing.assert_array_equal(samples.gather("label"), wanted, strict=True)
    np.testing.assert_array_equal(samples.read_box("label", 1, ()), wanted[1], strict=True)
    out = np.empty(wanted.shape[1:])
    samples.copy_box("label", 2, (), out)
    np.testing.assert_array_equal(out, wanted[2])
    assert samples.shapes("label") == [wanted.shape[1:]] * 3


def test_polars_reads_the_table(path):
    frame = polars.read_ipc(path / Manifest.load(path).table.file)
    assert frame.to_dict(as_series=False) == visits()


def test_the_same_table_gets_the_same_file(path):
    folder = ShardFolder(path)
    entry = folder.manifest.table
    assert write_table(path, folder.table, entry.fields, ["AD", "CN"])[0] == entry


@pytest.mark.parametrize(
    ("labels", "classes"), [([0, 2, 1], ["crane", "crane", "h\udce9n"]), ([0, -1, 1], ["a", "b"])]
)
def test_class_numbers_survive_odd_classes(tmp_path, labels, classes):
    path = write_shards(tmp_path / "s", [{"x": 0}] * 3)
    with_table(path, {"label": labels}, ["label"], classes)
    with_table(path, ShardFolder(path).table, ["label"], classes)
    assert everything(ShardFolder(path).reader()).gather("label").tolist() == labels


def test_version_1_gets_a_table_from_its_shards(tmp_path):
    train = [{"key": f"t{n}", "x": np.zeros(3), "label": n % 2, "age": n / 2} for n in range(3)]
    splits = {"train": train, "test": [{"key": "u", "x": np.ones(3), "age": 9.0}]}
    folder = ShardFolder(write_shards(tmp_path / "s", splits, per_shard=2, classes="ab"))
    assert folder.reader().table().to_pydict() == {
        "key": ["t0", "t1", "t2", "u"],
        "split": ["train"] * 3 + ["test"],
        "label": ["a", "b", "a", None],
        "age": [0, 0.5, 1, 9],
    }
    assert folder.reader(["test"]).value("key", 0) == "u"


def test_identity_follows_the_samples_and_not_their_labels(path):
    before = ShardFolder(path).reader(["train"])
    corrected = visits() | {"label": ["CN"] * 12}
    with_table(path, corrected, ["key", "label", "site", "age"], ["AD", "CN"])
    assert ShardFolder(path).reader(["train"]).dataset_id == before.dataset_id
    halves = [before.subset(np.arange(8) % 2 == half).dataset_id for half in (0, 1)]
    assert len({before.dataset_id, *halves}) == 3


def test_a_migrated_shard_keeps_its_identity():
    folder = ShardFolder(Path(__file__).parents[1] / "fixtures" / "shards-v1" / "arrow")
    before, manifest = folder.reader(["val"]).dataset_id, folder.manifest
    shards = [dataclasses.replace(s, checksum="new", replaces=s.checksum) for s in manifest.shards]
    folder.manifest = dataclasses.replace(manifest, shards=shards)
    assert folder.reader(["val"]).dataset_id == before == manifest.shards[-1].checksum


@pytest.mark.skipif(sys.platform == "win32", reason="Windows deletes no mapped file")
def test_an_open_reader_keeps_its_version_or_fails_clearly(path):
    folder = ShardFolder(path)
    reader, old = folder.reader(["train"]), folder.manifest
    pickled = pickle.dumps(reader)
    with_table(path, visits() | {"label": ["CN"] * 12}, ["key", "label", "site", "age"], ["CN"])
    (path / old.table.file).unlink()
    assert everything(reader).gather("label").tolist() == [0, 1, 1, 1] * 2
    with pytest.raises(FormatError, match="open it again"):
        everything(pickle.loads(pickled))
    (path / old.shards[0].file).unlink()
    with pytest.raises(FormatError, match="was updated"):
        folder.reader()


@pytest.mark.parametrize(
    ("rows", "message"),
    [([0] * 12, "two rows"), (range(1, 13), "outside"), (range(-1, 11), "outside")],
)
def test_wrong_stored_rows_are_never_followed(tmp_path, rows, message):
    path = cohort(tmp_path / "s", visits() | {STORED_ROW: list(rows)})
    with pytest.raises(FormatError, match=message):
        ShardFolder(path).reader()
