"""What `stats()` counts, and what it advises a real loader with one known bottleneck."""

import re
import time

import numpy as np
import pytest

from shardloader import Augment, ShardLoader
from shardloader.loading.device import backend as devices
from tests.builders import Numbered, numbered_shards, write_shards
from tests.loading.simulated import LateBackend
from tests.loading.test_sizes import Sized
from tests.scenarios.running import linux_only

pytestmark = pytest.mark.filterwarnings("ignore:.*(cores|A batch of)")


class Clock:
    """Stands in for the stats' clocks, so that no advice depends on how busy this machine is.

    Each reading takes `tick` seconds, of which the share `busy` is spent on the CPU. A forked
    worker has a copy of its own.
    """

    def __init__(self):
        self.now, self.tick, self.busy = 1.0, 0.01, 1.0

    def read(self):
        self.now += self.tick
        return self.now

    def take_an_hour(self, value):
        self.now += 3600
        return value


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", clock.read)
    monkeypatch.setattr(time, "process_time", lambda: clock.now * clock.busy)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")  # So one worker fills the job's cores.
    return clock


def advice_for(source, batch_size=4, step=lambda batch: None, **options):
    with ShardLoader(source, batch_size, **{"num_workers": 1, **options}) as loader:
        for batch in loader:
            step(batch)
        return str(loader.stats()).splitlines()[-1]


def test_a_slow_training_step_needs_no_change(shards, clock):
    assert "Change nothing" in advice_for(shards, num_workers=0, step=clock.take_an_hour)


@linux_only
@pytest.mark.parametrize(("workers", "reason"), [(0, "cores are free"), (3, "only take turns")])
def test_the_workers_should_match_the_cores(shards, clock, workers, reason):
    assert re.search(f"num_workers=1: .*{reason}", advice_for(shards, num_workers=workers))


@linux_only
@pytest.mark.parametrize("sizes", [[100_000] * 8, [1000] + [400_000] * 7], ids=["deep", "large"])
def test_the_advised_memory_limit_is_enough(clock, sizes):
    advice = advice_for(Sized(sizes), 1, num_workers=2, memory_limit=300_000)
    limit = int(re.search(r"Set memory_limit=(\d+)", advice)[1])
    assert "memory_limit" not in advice_for(Sized(sizes), 1, num_workers=2, memory_limit=limit)


def test_slow_transfers_are_blamed(shards, clock, monkeypatch):
    backend = LateBackend()
    monkeypatch.setattr(backend, "copy", lambda tensor: clock.take_an_hour(tensor.clone()))
    monkeypatch.setattr(devices, "open_backend", lambda device: backend)
    assert "transfers take the time" in advice_for(shards, num_workers=0, device="cpu")


def test_quick_batches_should_be_larger(shards, clock):
    clock.tick = 1e-6
    assert "Raise batch_size" in advice_for(shards, num_workers=0)


@linux_only
def test_slow_code_of_the_users_is_blamed(shards, clock):
    assert "Move work from transform" in advice_for(shards, transform=clock.take_an_hour)
    assert "shardloader.convert" in advice_for(Numbered())


@linux_only
@pytest.mark.parametrize(
    ("codec", "augment", "advice"),
    [
        (None, None, "more cores"),
        (None, Augment(flip=(0,)), "Move the Augment"),
        ("zstd", None, "--codec lz4"),
        ("zstd", Augment(flip=(0,)), "decoding and augmenting"),
    ],
)
def test_the_disk_is_blamed_only_while_the_cpu_is_idle(tmp_path, clock, codec, augment, advice):
    samples = [{"image": np.ones((1, 64, 64, 64), np.float32)}] * 8
    folder = write_shards(tmp_path / "s", samples, codec=codec)
    assert advice in advice_for(folder, 2, augment=augment)
    clock.busy = 0.1
    assert "local disk" in advice_for(folder, 2, augment=augment)


@linux_only
def test_copying_at_the_speed_of_memory_leaves_only_smaller_samples(tmp_path, clock):
    clock.tick = 5e-4
    assert "memory speed" in advice_for(numbered_shards(tmp_path / "s", 8, 500_000))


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
