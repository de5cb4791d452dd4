"""Folders of noise, in which no misplaced or missing byte goes unnoticed."""

import numpy as np
from numpy.testing import assert_array_equal

from shardloader.shards.folder import ShardFolder
from shardloader.storage.locations import open_store
from tests.builders import write_shards
from tests.shards.cohorts import edit_manifest

WIDTH = 100_000


def noise(index, seed=0):
    return np.random.default_rng([seed, index]).integers(1, 256, WIDTH, np.uint8)


def noise_shards(folder, count=24, seed=0, per_shard=8):
    samples = [{"key": f"case{i}", "image": noise(i, seed), "label": i} for i in range(count)]
    return write_shards(folder, samples, per_shard=per_shard)


def without_page_checksums(folder):
    """As release 0.1.0 wrote it."""
    edit_manifest(folder, lambda m: [shard.pop("page_checksums") for shard in m["shards"]])
    return folder


def open_reader(location, **options):
    return ShardFolder(open_store(location, **options)).reader()


def check(reader, indices=None, seed=0, at_once=4):
    indices = np.arange(len(reader)) if indices is None else np.array(indices)
    for first in range(0, len(indices), at_once):
        some = indices[first : first + at_once]
        samples = reader.select(some)
        assert_array_equal(samples.gather("image"), [noise(index, seed) for index in some])
        assert samples.texts("key") == [f"case{index}" for index in some]


def shard_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.arrow"))


def flip_byte(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0xFF]))
