"""Very many shards, and very large ones."""

import dataclasses
import os
import shutil

import numpy as np
import pytest

from shardloader import ShardDataset
from shardloader.shards.manifest import SUFFIXES, Manifest
from shardloader.shards.writer import ShardWriter
from tests.builders import Numbered, write_format_1
from tests.scenarios.running import linux_only, run

pytestmark = [linux_only, pytest.mark.parametrize("container", ["arrow", "hdf5"])]


def test_10000_shards_load_under_ulimit_256(container, tmp_path):
    # Format 1 has no table, which would have to be multiplied too.
    folder = write_format_1(tmp_path / "s", list(Numbered(20, 4)), container, per_shard=2)
    manifest = Manifest.load(folder)
    copies = []
    for number, shard in enumerate(manifest.shards * 1000):
        os.link(folder / shard.file, folder / (name := f"copy{number}{SUFFIXES[container]}"))
        copies.append(dataclasses.replace(shard, file=name))
    dataclasses.replace(manifest, shards=copies).save(folder)
    body = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        for workers in (0, 2):
            labels = checked_labels(ShardLoader(source, 200, True, num_workers=workers))
            say(sorted(labels) == sorted([*range(20)] * 1000))
    """
    assert run(body, folder, tmp_path).split() == ["True", "True"]


def test_a_shard_over_4_gb_reads_back_past_that_mark(container, tmp_path):
    if shutil.disk_usage(tmp_path).free < 12e9:
        pytest.skip("needs 12 GB of free disk")
    path = tmp_path / f"large{SUFFIXES[container]}"
    try:
        with ShardWriter(path) as writer:
            for index in range(66):
                writer.add({"x": np.full((64 << 20) + index, index, np.uint8), "y": [index, 1]})
            written = writer.finish()
        Manifest(container, written.fields, [written.shard], version=1).save(tmp_path)
        assert written.shard.nbytes > 2**32
        last = ShardDataset(tmp_path)[65]
        assert (len(last["x"]), last["x"].min(), last["x"].max()) == ((64 << 20) + 65, 65, 65)
        assert last["y"].tolist() == [65, 1]
    finally:
        path.unlink(missing_ok=True)
