"""Array files with a sample in each row."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

from shardloader import ShardDataset, SourceError, convert
from shardloader.cli.convert import main
from shardloader.sources.rows import rows_in

IMAGES = np.random.default_rng(0).integers(0, 9000, (700, 40, 50)).astype(np.int16)
LABELS = np.arange(700, dtype=np.uint8)[:, None]


def write(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, *arrays.values())
    elif path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            for name, array in arrays.items():
                file.create_dataset(name, data=array, compression="gzip" if array.ndim else None)
    return path


def rows(source, max_bytes=1 << 20):
    return rows_in(source, max_bytes, lambda folder: False, [])


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.h5"])
@pytest.mark.parametrize("images", [IMAGES, np.asfortranarray(IMAGES), IMAGES.astype(">i2")])
def test_each_row_is_a_sample_in_any_order(tmp_path, name, images):
    found = pickle.loads(pickle.dumps(rows(write(tmp_path / name, scans=images))))
    assert_array_equal([sample["image"] for sample in found], IMAGES, strict=True)
    for index in (699, 3, 400):
        assert found[index]["key"] == f"a/{index}"
        assert_array_equal(found[index]["image"], IMAGES[index])


@pytest.mark.parametrize("workers", ["processes", "threads"])
@pytest.mark.parametrize("extension", ["npz", "h5"])
def test_workers_share_the_rows_of_a_folder(tmp_path, extension, workers):
    for name in ("b", "a"):
        write(tmp_path / f"in/{name}.{extension}", image=IMAGES, label=LABELS)
    source = rows(tmp_path / "in")
    source[0]
    with ThreadPoolExecutor(2) as threads:
        how = {"jobs": 2} if workers == "processes" else {"executor": threads}
        convert(source, tmp_path / "out", shard_size="500kB", **how)
    samples = list(ShardDataset(tmp_path / "out"))
    assert [one["key"] for one in samples] == [f"{n}/{i}" for n in "ab" for i in range(700)]
    assert_array_equal([one["image"] for one in samples], np.tile(IMAGES, (2, 1, 1)))
    assert [one["label"] for one in samples] == 2 * LABELS[:, 0].tolist()


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.h5"])
def test_a_large_file_is_never_held_whole(tmp_path, name):
    path = write(tmp_path / name, image=np.ones((1000, 256, 256), np.uint8))
    tracemalloc.start()
    try:
        assert sum(int(sample["image"][0, 0]) for sample in rows(path)) == 1000
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("files", "fields"),
    [
        ({"m.npz": "train_images train_labels val_images val_labels"}, "images labels"),
        ({"m.npz": "x_train y_train x_valid y_valid"}, "x y"),
        ({"m.h5": "train/image train/label val/image val/label"}, "image label"),
        ({"train.h5": "image label", "val.h5": "image label"}, "image label"),
        ({"train/a.npz": "image label", "val/a.npz": "image label"}, "image label"),
        ({f"{a}_{split}.npy": a for split in ("train", "val") for a in "xy"}, "x y"),
    ],
)
def test_names_give_the_splits(tmp_path, files, fields):
    for file, names in files.items():
        arrays = {}
        for name in names.split():
            values = LABELS if "label" in name or name[0] == "y" else IMAGES
            arrays[name] = values[:5] if "train" in file + name else values[5:8]
        write(tmp_path / file, **arrays)
    found, (image, label) = rows(tmp_path), fields.split()
    assert {split: len(one) for split, one in found.items()} == {"train": 5, "val": 3}
    assert len({sample["key"] for one in found.values() for sample in one}) == 8
    assert_array_equal(found["val"][1][image], IMAGES[6])
    assert_array_equal(found["val"][1][label], np.int64(6), strict=True)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.h5": {"x": IMAGES, "y": LABELS[:9]}}, r"'x' \(700, 40, 50\) in .*'y' \(9, 1\) in"),
        ({"a.npz": {"x": IMAGES, "rate": np.array(2)}}, r"one length.*'rate' \(\)"),
        ({"a.npz": {"x": IMAGES, "key": LABELS}}, "one is 'key'"),
        ({"a.npy": {"x": IMAGES}, "a.npz": {"x": IMAGES}}, "the same keys"),
        ({"scans.npy": {"x": IMAGES}, "ages.npy": {"x": LABELS}}, "are unlike"),
        ({"train.npy": {"x": IMAGES}, "more.npy": {"x": IMAGES}}, "No name gives a split.*more"),
        ({"a.npy": {"x": IMAGES.reshape(1, -1)}}, "more than the limit"),
        ({}, "found none"),
    ],
)
def test_what_is_no_table_is_refused(tmp_path, files, message):
    for file, arrays in files.items():
        write(tmp_path / file, **arrays)
    with pytest.raises(SourceError, match=message):
        rows(tmp_path)


@pytest.mark.parametrize(
    ("images", "targets", "field"),
    [("ct", "mask", "mask"), ("t1", "liverSeg", "seg"), ("data", "data_labels", "labels")],
)
def test_the_only_two_files_of_a_folder_are_joined(tmp_path, images, targets, field):
    for folder in ("train", "val"):
        write(tmp_path / f"{folder}/{images}.npy", x=IMAGES[:6])
        write(tmp_path / f"{folder}/{targets}.npy", x=IMAGES[:6] % 2)
    found = rows(tmp_path)["val"]
    assert len(found) == 6 and found[5].keys() == {"key", "image", field}
    assert_array_equal(found[5]["image"], IMAGES[5])
    assert_array_equal(found[5][field], IMAGES[5] % 2)


@pytest.mark.parametrize(
    "names", ["ct pet mask", "ct_train mask_test", "image_1 mask_2", "a/ct b/mask", "x y a_mask"]
)
def test_masks_without_a_clear_partner_are_refused(tmp_path, names):
    for name in names.split():
        write(tmp_path / f"{name}.npy", x=IMAGES[:6])
    with pytest.raises(SourceError, match=r"mask.* is named like masks.*a_images\.npy"):
        rows(tmp_path)


def test_masks_alone_are_a_dataset(tmp_path):
    for name in ("mask_1", "mask_2"):
        write(tmp_path / f"{name}.npy", x=IMAGES[:6])
    assert len(rows(tmp_path)) == 12


@pytest.mark.parametrize(
    ("names", "count"),
    [
        ("cat/a dog/a", 1),
        ("train/cat/a train/dog/a val/cat/a val/dog/a", 1),
        ("train/a val/a", 0),
        ("cat/a_images cat/a_labels dog/a_images dog/a_labels", 0),
    ],
)
def test_folders_that_give_no_classes_get_a_warning(tmp_path, caplog, names, count):
    for name in names.split():
        write(tmp_path / f"in/{name}.npy", x=(LABELS if "labels" in name else IMAGES)[:6])
    convert(tmp_path / "in", tmp_path / "out", rows=True, jobs=1)
    assert caplog.text.count("folders give no classes") == count


def test_damage_is_found_before_any_row_is_given(tmp_path):
    np.savez(path := tmp_path / "a.npz", image=IMAGES)
    data = bytearray(path.read_bytes())
    data[100_000] ^= 1
    path.write_bytes(data)
    with pytest.raises(SourceError, match=r"a\.npz is damaged"):
        rows(path)


def test_a_file_that_is_replaced_meanwhile_is_refused(tmp_path):
    found = rows(write(tmp_path / "a.npy", x=IMAGES[:9]))
    write(tmp_path / "a.npy", x=IMAGES[9:])
    with pytest.raises(SourceError, match="changed while"):
        found[0]


@pytest.mark.parametrize(
    ("shapes", "hints"),
    [
        ({"images": (5000, 28, 28), "labels": (5000,)}, 1),
        ({"x_train": (600, 784), "y_train": (600, 1), "x_test": (300, 784), "y_test": (300,)}, 1),
        ({"digits": (5000, 28, 28)}, 1),
        ({"image": (600, 128, 128), "label": (600, 128, 128)}, 0),
        ({"kspace": (35, 15, 64, 36), "target": (35, 32, 32)}, 0),
        ({"a": (900, 64, 64, 3), "time": (900,)}, 0),
        ({"video": (5000, 28, 28), "labels": (5000,)}, 0),
        ({"points": (5000, 3), "labels": (5000,)}, 0),
        ({"eeg": (50000, 64)}, 0),
    ],
)
def test_a_file_that_looks_like_rows_gets_a_hint(tmp_path, caplog, shapes, hints):
    write(tmp_path / "in/a.npz", **{name: np.zeros(one, np.uint8) for name, one in shapes.items()})
    convert(tmp_path / "in", tmp_path / "out", dry_run=True, jobs=1)
    assert caplog.text.count("--rows") == hints


def test_the_command_converts_rows_and_remembers_the_flag(tmp_path, monkeypatch):
    def run(*flags):
        result = CliRunner().invoke(main, ["cubes.h5", *flags])
        return result.exit_code, result.output

    monkeypatch.chdir(tmp_path)
    cubes = IMAGES[:, :36, :6].reshape(-1, 6, 6, 6)
    write(tmp_path / "cubes.h5", scan=cubes[:20], label=LABELS[:20] % 2)
    assert "pass --rows" in run("--to", "arrow")[1]
    assert run("--to", "arrow", "--rows", "--split", "train=0.5,test=0.5", "--size", "4")[0] == 0
    write(tmp_path / "cubes.h5", scan=cubes[:30], label=LABELS[:30] % 2)
    assert "added     10" in run("--update")[1]
    (sample,) = ShardDataset("cubes.shards", split="all").where(key="cubes/25")
    assert_array_equal(sample["scan"], cubes[25, 1:5, 1:5, 1:5])
    assert "cannot be used with --rows" in run("--update", "--layout", "files")[1]
