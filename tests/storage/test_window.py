"""Which shards stay mapped when a limit is reached."""

import errno
import weakref

import numpy as np
import pytest

from shardloader.storage import window
from shardloader.storage.window import MappedShards

SHARD_BYTES = 1000


class Mapper:
    """Makes stand-ins for maps, and has address space for only `room` of them."""

    def __init__(self, room=1000):
        self.room, self.count, self.alive = room, 0, weakref.WeakValueDictionary()

    def __call__(self, shard):
        if len(self.alive) >= self.room:
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        self.count += 1
        memory = self.alive[self.count] = np.full(SHARD_BYTES, shard, np.uint8)
        return memory


def read(mapped, mapper, shards):
    shown = mapped.window(np.array(shards), 1, mapper)
    assert shown.bytes[shown.starts[shards]].tolist() == list(shards)


def test_a_dataset_a_little_over_the_limit_maps_only_a_little_again(monkeypatch):
    monkeypatch.setattr(window, "MIN_TOUCHED_BYTES", 100 * SHARD_BYTES)
    monkeypatch.setattr(window, "available_memory", lambda: 0)
    mapped, mapper = MappedShards(np.full(105, SHARD_BYTES)), Mapper()
    for shard in np.random.default_rng(0).integers(0, 105, 3000):
        read(mapped, mapper, [shard])
        assert len(mapper.alive) <= 101
    assert 105 < mapper.count < 350  # Dropping all at the limit takes about 900.


def test_shards_are_unmapped_when_the_address_space_runs_out():
    mapped, mapper = MappedShards(np.full(10, SHARD_BYTES)), Mapper(room=3)
    for first in range(9):
        read(mapped, mapper, [first, first + 1])
    with pytest.raises(MemoryError, match=r"no address space left to map the 4\.0 kB"):
        read(mapped, mapper, [0, 1, 2, 3])
