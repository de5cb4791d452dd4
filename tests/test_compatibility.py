"""What any release wrote, every later one reads."""

import json

import numpy as np
import pytest

from shardloader import ShardDataset
from shardloader.loading.order.state import STATE_VERSION
from shardloader.shards.manifest import Manifest
from shardloader.shards.verify import verify_shard
from tests.fixtures.generate import HERE, loaders, next_batch, sample


@pytest.mark.parametrize("version", [1])
@pytest.mark.parametrize("container", ["arrow", "hdf5"])
def test_shards_of_every_version_open_whole(version, container):
    folder = HERE / f"shards-v{version}" / container
    manifest = Manifest.load(folder)
    assert manifest.splits == {"train": 4, "val": 2}
    for shard in manifest.shards:
        verify_shard(folder, manifest, shard)
    for index, found in enumerate(ShardDataset(folder, split="all")):
        assert list(found) == list(sample(index))
        for name, value in sample(index).items():
            assert np.array_equal(found[name], value)


@pytest.mark.parametrize("version", range(1, STATE_VERSION + 1))
def test_states_of_every_version_resume_with_the_same_batch(version):
    saved = json.loads((HERE / f"states-v{version}.json").read_text())
    assert saved
    for name, entry in saved.items():
        loader, key = loaders()[name]
        loader.load_state_dict(entry["state"])
        assert next_batch(iter(loader), key) == entry["next"], name
