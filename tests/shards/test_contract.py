"""One contract for both containers, raw and compressed."""

import os
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardloader import FormatError, SourceError
from shardloader.schema import NUMBER_TYPES, public
from shardloader.shards import writer
from shardloader.shards.encodings import choice
from shardloader.shards.manifest import SUFFIXES, Manifest
from shardloader.shards.reader import ShardReader
from shardloader.shards.verify import verify_shard
from shardloader.storage import window
from tests.builders import write_shards
from tests.shards.cohorts import edit_manifest


@pytest.fixture(params=["arrow", "hdf5"])
def container(request, monkeypatch):
    monkeypatch.setattr(writer, "BLOCK_SAMPLES", 3)  # Several blocks to a shard.
    return request.param


@pytest.fixture(params=["raw", "compressed"])
def codec(request, container, monkeypatch):
    for limit in ("_SMALLEST_IMAGE_BYTES", "_SMALLEST_VECTOR_BYTES"):
        monkeypatch.setattr(choice, limit, 1)  # Every array is compressed, however small.
    return choice.DEFAULT_CODECS[container] if request.param == "compressed" else None


@pytest.fixture
def store(container, codec, tmp_path):
    def write(samples, per_shard=7):
        return write_shards(tmp_path / "s", samples, container, per_shard, codec=codec)

    return write


def open_reader(folder):
    return ShardReader(folder, Manifest.load(folder))


def assert_holds(folder, samples):
    reader = open_reader(folder)
    assert len(reader) == len(samples)
    for index, sample in enumerate(samples):
        for name, value in sample.items():
            if isinstance(value, str | bytes):
                assert reader.value(name, index) == value
            else:
                assert reader.value(name, index).shape == np.shape(value)
                assert_array_equal(reader.value(name, index), value)
    manifest = Manifest.load(folder)
    for shard in manifest.shards:
        verify_shard(folder, manifest, shard)


@pytest.mark.parametrize("dtype", NUMBER_TYPES)
def test_every_type_comes_back_as_scalar_fixed_and_varying(store, dtype):
    rng = np.random.default_rng(0)

    def values(*shape):
        real = rng.integers(0, 3, shape)
        return np.asarray(real + 1j * (real + 1) if "complex" in dtype else real).astype(dtype)

    samples = [{"a": values(), "b": values(2, 3), "c": values(2, i % 4)} for i in range(17)]
    folder = store(samples)
    assert_holds(folder, samples)
    assert {field.dtype for field in public(open_reader(folder).fields).values()} == {dtype}


def test_text_and_odd_field_names_come_back_unchanged(store):
    texts = ["", "naïve 脳", "nul\0", " =1+1 ", "x" * 9000]
    samples = [{"a/b": t, "%2F": t.encode() + b"\xff", ".": 1, "empty": ""} for t in texts * 3]
    assert_holds(store(samples), samples)


def test_big_endian_and_fortran_arrays_keep_their_values(store):
    samples = [
        {"x": np.asfortranarray(np.arange(i, i + 24, dtype=">i2").reshape(2, 3, 4))}
        for i in range(4)
    ]
    assert_holds(store(samples), samples)


@pytest.mark.parametrize("late", [1, 5, 12])
def test_a_late_sample_widens_the_type_shape_and_rank_of_all(store, late):
    samples = [{"x": np.full((2, 2), i, np.uint8)} for i in range(15)]
    samples[late] = {"x": np.full((3, 1, 2), 0.5, np.float32)}
    folder = store(samples)
    assert_holds(folder, samples)
    assert open_reader(folder).fields["x"].dtype == "float32"
    assert not list(folder.glob(".*"))


def test_a_reused_buffer_is_stored_as_it_was_when_added(container, codec, tmp_path):
    buffer = np.zeros(4)
    with writer.ShardWriter(tmp_path / f"a{SUFFIXES[container]}", codec=codec) as shard:
        for value in range(5):
            buffer[:] = value
            shard.add({"x": buffer})
        written = shard.finish()
    assert [sample["x"][0] for sample in written.samples(tmp_path)] == list(range(5))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"x": "text"}, "uint64 in some samples and string in others"),
        ({"y": 1}, "fields"),
        ({"x": None}, "NoneType"),
        ({"x": -1}, "does not fit int64"),
    ],
)
def test_a_refused_sample_loses_none_of_the_others(container, tmp_path, bad, message):
    with writer.ShardWriter(tmp_path / f"a{SUFFIXES[container]}") as shard:
        shard.add({"x": np.uint64(2**63)})
        with pytest.raises(SourceError, match=message):
            shard.add(bad)
        shard.add({"x": np.uint64(7)})
        written = shard.finish()
    assert [sample["x"].item() for sample in written.samples(tmp_path)] == [2**63, 7]


@pytest.mark.parametrize("width", [1, 2, 3, 128, 5000])
def test_a_gather_across_shards_equals_indexing(store, codec, width):
    rows = np.random.default_rng(0).random((40, width), np.float32)
    reader = open_reader(store([{"x": row} for row in rows]))
    for count in (1, 3, 50 if codec else 2000):
        indices = np.random.default_rng(count).integers(0, 40, count)
        out = np.empty((count, width), np.float32)
        reader.select(indices).gather("x", out=out)
        assert_array_equal(out, rows[indices])


@pytest.mark.parametrize("limit", ["MAX_MAPPED_SHARDS", "MIN_TOUCHED_BYTES"])
def test_maps_are_dropped_at_the_limit_and_earlier_views_stay_valid(store, monkeypatch, limit):
    monkeypatch.setattr(window, limit, 2)
    monkeypatch.setattr(window, "available_memory", lambda: 0)
    reader = open_reader(store([{"x": [i, i]} for i in range(20)], per_shard=1))
    views = [reader.value("x", index) for index in range(20)]
    assert len(reader.files.map(np.array([19]), 0)[0].maps) <= 3
    assert_array_equal(views, [[i, i] for i in range(20)])


def test_a_pickled_reader_carries_no_data(store):
    reader = open_reader(store([{"x": np.full(100_000, i)} for i in range(3)]))
    reader.value("x", 0)
    assert len(pickle.dumps(reader)) < 5000
    assert pickle.loads(pickle.dumps(reader)).value("x", 2)[0] == 2


@pytest.fixture
def folder(store):
    return store([{"x": np.arange(i + 1), "y": i} for i in range(10)])


def second_shard(folder):
    return folder / Manifest.load(folder).shards[1].file


def test_an_unfinished_folder_is_refused(folder):
    (folder / "manifest.json").unlink()
    with pytest.raises(FormatError, match="unfinished"):
        open_reader(folder)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 100)])
def test_a_missing_or_short_shard_is_refused_by_name(folder, damage):
    damage(path := second_shard(folder))
    with pytest.raises(FormatError, match=path.name):
        open_reader(folder)


def test_a_shard_cut_after_opening_is_an_error_and_no_bus_error(folder):
    reader = open_reader(folder)
    os.truncate(second_shard(folder), 10)
    with pytest.raises(FormatError, match="changed or removed"):
        reader.value("x", 9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=9), "format version 9.*Upgrade"),
        (lambda m: m["fields"]["x"].update(encoding="zstd"), "'x' with encoding 'zstd'"),
        (lambda m: m["fields"]["y"].update(dtype="int32"), "field 'y'"),
        (lambda m: m["shards"][1]["extents"]["x"]["values"].__setitem__(0, 2**40), "00001"),
        (lambda m: m["shards"][1]["extents"]["y"]["values"].__setitem__(0, -8), "00001"),
        (lambda m: m["shards"][1]["extents"]["y"]["values"].pop(), "damaged"),
        (lambda m: m["shards"][1].update(file="../other.arrow"), "outside"),
        (lambda m: m.pop("shards"), "damaged"),
    ],
)
def test_a_wrong_manifest_is_refused_on_opening(folder, change, message):
    edit_manifest(folder, change)
    with pytest.raises(FormatError, match=message):
        open_reader(folder)


@pytest.mark.parametrize("column", ["offsets", "shape"])
def test_a_damaged_index_in_a_shard_is_never_followed(folder, column):
    manifest = Manifest.load(folder)
    shard = manifest.shards[1]
    with (folder / shard.file).open("r+b") as file:
        file.seek(shard.extents["x"][column][0] + 8)
        file.write((2**40).to_bytes(8, "little"))
    with pytest.raises(FormatError, match=shard.file):
        open_reader(folder).value("x", 8)
    with pytest.raises(FormatError, match="checksum"):
        verify_shard(folder, manifest, shard)


def test_verify_finds_an_offset_that_is_in_bounds_but_wrong(folder):
    edit_manifest(folder, lambda m: m["shards"][0]["extents"]["y"]["values"].__setitem__(0, 8))
    manifest = Manifest.load(folder)
    with pytest.raises(FormatError, match="not where the manifest says"):
        verify_shard(folder, manifest, manifest.shards[0])


@pytest.mark.parametrize("change", [{"dtype": "int32"}, {"shape": [3, 2], "max_shape": [3, 2]}])
def test_verify_finds_a_type_or_shape_that_fits_but_is_wrong(store, change):
    folder = store([{"x": np.ones((2, 3), np.float32)}])
    edit_manifest(folder, lambda m: m["fields"]["x"].update(change))
    manifest = Manifest.load(folder)
    with pytest.raises(FormatError, match=r"'x' is float32 .* there|unexpected shape \(2, 3\)"):
        verify_shard(folder, manifest, manifest.shards[0])
