"""Compression changes no batch, by any path."""

import sys

import numpy as np
import pytest

from shardloader import (
    Augment,
    FormatError,
    GridPatches,
    RandomPatches,
    ShardDataset,
    ShardLoader,
    Slices,
    convert,
)
from shardloader.shards.manifest import Manifest
from shardloader.shards.verify import verify_shard
from tests.builders import assert_same

SOURCES = {
    "padded": lambda data: data,
    "patches": lambda data: RandomPatches(data, (20, 48, 20), 2, foreground=0.5),
    "grid": lambda data: GridPatches(data, 32),
    "slices": lambda data: Slices(data, context=1),
    "mirrored": lambda data: RandomPatches(data, 24, augment=Augment(flip=(0, 2))),
}


def scans():
    rng = np.random.default_rng(0)
    for number in range(3):
        image = rng.integers(0, 900, (2, 50, 40 + number, 34), np.int16)
        mask = (image[:1] > 800).astype(np.uint8)
        yield {"key": f"case{number}", "image": image, "affine": np.eye(4), "mask": mask}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("compressed")
    forms = {"raw": {}, "arrow": {"compress": True}, "hdf5": {"compress": True, "to": "hdf5"}}
    return {
        name: convert(list(scans()), root / name, normalize="zscore", **options).path
        for name, options in forms.items()
    }


def batches(source, **options):
    return list(ShardLoader(source, 2, shuffle=True, seed=0, **{"num_workers": 0, **options}))


@pytest.mark.parametrize("kind", SOURCES)
def test_batches_equal_those_of_raw_shards(folders, tmp_path, kind):
    def load(form, **options):
        return batches(SOURCES[kind](ShardDataset(folders[form], **options)))

    expected = load("raw")
    assert_same(load("arrow"), expected)
    cache = None if sys.platform == "win32" else tmp_path / "cache"
    assert_same(load("hdf5", cache=cache), expected)


def test_a_damaged_sample_is_named_by_a_worker_and_can_be_skipped(tmp_path, caplog):
    folder = convert(list(scans()), tmp_path / "s", compress=True).path
    (shard,) = Manifest.load(folder).shards
    start, size = shard.extents["image"]["values"]
    with (folder / shard.file).open("r+b") as file:
        file.seek(start + size // 2)
        file.write(b"damage")
    with pytest.raises(FormatError, match="sample 'case1'"):
        verify_shard(folder, Manifest.load(folder), shard)
    data = ShardDataset(folder)
    with pytest.raises(FormatError, match="sample 'case1'"):
        batches(data, num_workers=1)
    keys = [key for batch in batches(data, on_error="skip") for key in batch["key"]]
    assert "Skipped sample 1 (key 'case1')" in caplog.text
    assert sorted(keys) == ["case0", "case2"]
