import dataclasses

import numpy as np
import pytest

from shardloader import Augment, ShardLoader
from shardloader.loading.stats import Stats
from tests.builders import write_shards

STARVED = Stats(
    batches=100,
    wait_seconds=5,
    consumer_seconds=5,
    read_seconds=10,
    workers=4,
    cores=4,
    slots=10,
    slots_wanted=10,
    slot_bytes=10**9,
    shard_backed=True,
)


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"wait_seconds": 0.01}, "Change nothing"),
        ({"workers": 1}, "num_workers=4"),
        ({"workers": 32, "slots": 66, "slots_wanted": 66}, "num_workers=4"),
        ({"slots": 3}, f"memory_limit={10**10}"),
        ({"oversized": 30, "largest_batch_bytes": 77}, "memory_limit=770"),
        ({"transform_seconds": 50}, "device_transform"),
        ({"transfer_seconds": 4}, "transfers"),
        ({"read_seconds": 0.001}, "batch_size"),
        ({"shard_backed": False}, "shardloader.convert"),
        ({"slot_bytes": 10**7}, "local disk"),
        ({"slot_bytes": 10**7, "augments": True, "cpu_seconds": 1}, "local disk"),
        ({"slot_bytes": 10**7, "cpu_seconds": 9}, "more cores"),
        ({"augments": True, "cpu_seconds": 9}, "Move the Augment"),
        ({"decodes": True, "cpu_seconds": 9}, "--codec lz4"),
        ({"augments": True, "decodes": True, "cpu_seconds": 9}, "decoding and augmenting"),
        ({"worker_growth_bytes": 10**10, "could_renew": True, "wait_seconds": 0}, "worker_memory"),
        ({"worker_growth_bytes": 10**10}, "memory speed"),
        ({}, "memory speed"),
    ],
)
def test_the_printed_stats_end_with_the_setting_to_change(change, advice):
    assert advice in str(dataclasses.replace(STARVED, **change)).splitlines()[-1]


def unchanged(sample):
    return sample


@pytest.mark.parametrize("workers", [0, 1])
def test_a_snapshot_counts_what_was_delivered(shards, workers):
    loader = ShardLoader(shards, 6, num_workers=workers, transform=unchanged)
    before = loader.stats()
    list(loader)
    after = loader.stats()
    assert (before.batches, before.arena_bytes) == (0, 0)
    assert (after.batches, after.samples, after.lent + after.copied) == (7, 40, 7)
    assert after.arena_bytes == after.slots * after.slot_bytes > 0
    assert min(after.wait_seconds, after.read_seconds, after.transform_seconds) > 0


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("codec", "augment"), [("zstd", None), (None, Augment(flip=(0,)))])
def test_the_advice_is_told_what_the_work_is(tmp_path, workers, codec, augment):
    samples = [{"image": np.ones((1, 64, 64, 64), np.float32)}] * 4
    folder = write_shards(tmp_path / "s", samples, codec=codec)
    loader = ShardLoader(folder, 2, num_workers=workers, augment=augment)
    list(loader)
    stats = loader.stats()
    assert (stats.decodes, stats.augments) == (bool(codec), bool(augment))
    assert stats.cpu_seconds > 0
