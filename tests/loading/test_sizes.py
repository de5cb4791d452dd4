"""Slots grow to fit the batches, and memory_limit bounds whatever is in flight."""

import os
import pickle
import signal
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import IterableDataset, get_worker_info

from shardloader import ShardLoader
from shardloader.ring import pages, shared
from shardloader.workers.channel import Channel
from tests.builders import write_shards
from tests.scenarios.running import bytes_in_use, linux_only, workers_of


class Sized:
    """Sample i is `sizes[i]` bytes of the value i."""

    def __init__(self, sizes, as_bytes=False):
        self.sizes, self.as_bytes = sizes, as_bytes

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        array = np.full(self.sizes[index], index, np.uint8)
        return array.tobytes() if self.as_bytes else array


class SizedStream(IterableDataset):
    def __init__(self, sizes):
        self.samples = Sized(sizes)

    def __iter__(self):
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.samples[index] for index in range(first, len(self.samples), step))


def checked_sizes(batches):
    arrays = [np.frombuffer(b[0], np.uint8) if type(b[0]) is bytes else b.numpy() for b in batches]
    assert all((array == index).all() for index, array in enumerate(arrays))
    return [array.size for array in arrays]


@pytest.fixture
def largest_message(monkeypatch):
    """A one-item list: the most bytes that any message to this process has had."""
    largest, receive = [0], Channel.receive

    def measured(channel):
        message = receive(channel)
        largest[0] = max(largest[0], len(pickle.dumps(message)))
        return message

    monkeypatch.setattr(Channel, "receive", measured)
    return largest


@pytest.mark.filterwarnings("ignore:A batch of")
@settings(max_examples=25)
@given(
    sizes=st.lists(st.sampled_from([0, 1000, 70_000, 300_000, 900_000, 2_500_000]), max_size=12),
    kind=st.sampled_from(["arrays", "bytes", "stream"]),
    workers=st.sampled_from([0, 1, 3]),
    keeps=st.booleans(),
)
def test_any_run_of_sizes_arrives_whole_within_the_limit(sizes, kind, workers, keeps):
    sizes = [1000, *sizes]
    dataset = SizedStream(sizes) if kind == "stream" else Sized(sizes, kind == "bytes")
    with ShardLoader(dataset, num_workers=workers, memory_limit="2MB") as loader:
        kept = []
        for batch in loader:
            kept.append(batch if keeps or kind == "bytes" else batch.clone())
            assert loader.stats().arena_bytes <= 2_000_000
    assert checked_sizes(kept) == sizes


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("as_bytes", [False, True])
def test_nothing_large_travels_in_a_socket_and_no_slot_size_is_needed(largest_message, as_bytes):
    sizes = [1000 * 4**power for power in range(7)] + [4_000_000] * 9
    loader = ShardLoader(Sized(sizes, as_bytes), num_workers=2)
    assert checked_sizes(list(loader)) == sizes
    assert 0 < largest_message[0] < 70_000
    assert 4_096_000 <= loader.stats().slot_bytes < 5_200_000


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_beyond_the_limit_arrive_with_one_warning(workers):
    loader = ShardLoader(Sized([1000, 800_000, 900_000]), num_workers=workers, memory_limit="1MB")
    with pytest.warns(RuntimeWarning, match="more than half of memory_limit") as caught:
        assert checked_sizes(list(loader)) == [1000, 800_000, 900_000]
    assert [one.category for one in caught].count(RuntimeWarning) == 1
    assert loader.stats().oversized == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_the_limit_refuses_no_later_batch_even_if_the_first_needed_no_slot(workers):
    loader = ShardLoader(Sized([10, 800_000], True), num_workers=workers, memory_limit="1MB")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A batch of")
        assert checked_sizes(list(loader)) == [10, 800_000]


def test_a_field_of_bytes_counts_towards_the_size_of_a_batch(tmp_path):
    folder = write_shards(tmp_path / "s", [{"file": bytes([n]) * 100_000} for n in range(16)])
    loader = ShardLoader(folder, 8)
    assert [batch["file"][7][-1] for batch in loader] == [7, 15]
    assert loader.num_workers > 0
    assert loader.stats().slot_bytes >= 800_000


def test_slots_fit_the_largest_real_batch_and_not_each_axis_at_its_longest(tmp_path):
    shapes = [(1, 100, 100, 8), (1, 100, 8, 100), (1, 8, 100, 100)]
    folder = write_shards(tmp_path / "s", [{"image": np.ones(shape, "u1")} for shape in shapes])
    loader = ShardLoader(folder, 1, num_workers=1, memory_limit="1MB")
    assert [tuple(batch["image"].shape[1:]) for batch in loader] == shapes
    assert loader.stats().slot_bytes < 110_000


@linux_only
def test_outgrown_slots_give_their_memory_back(shared_memory):
    loader = ShardLoader(Sized([100_000 * 2**n for n in range(7)] + [1] * 9), num_workers=2)
    assert sum(batch.numel() for batch in loader) == 12_700_009
    held = bytes_in_use(shared_memory()[0])
    assert 0 < held <= loader.stats().arena_bytes + 6_500_000  # The last extra slot may linger.


@pytest.mark.skipif(not pages.can_reserve_late(), reason="needs Linux 5.14")
@pytest.mark.parametrize("workers", [0, 2])
def test_only_what_is_written_takes_memory(shared_memory, workers):
    loader = ShardLoader(Sized([100_000] * 9), num_workers=workers, slot_size="50MB")
    assert checked_sizes(list(loader)) == [100_000] * 9
    assert 0 < bytes_in_use(shared_memory()[0]) < 20_000_000


@pytest.mark.skipif(not pages.can_reserve_late(), reason="needs Linux 5.14")
def test_a_page_that_the_kernel_refuses_is_an_error_and_no_bus_error(shared_memory):
    loader = ShardLoader(Sized([100_000]), num_workers=0, slot_size="1MB")
    list(loader)
    loader.dataset.sizes = [900_000]
    os.truncate(shared_memory()[0], 0)  # Its pages can no longer be had.
    with pytest.raises(MemoryError, match="no memory for a batch of 900"):
        list(loader)


@linux_only
def test_an_older_kernel_reserves_the_slots_at_once(shared_memory, monkeypatch):
    for module in (pages, shared):
        monkeypatch.setattr(module, "can_reserve_late", lambda: False)
    loader = ShardLoader(Sized([100_000] * 9), num_workers=2, slot_size="1MB")
    assert checked_sizes(list(loader)) == [100_000] * 9
    assert bytes_in_use(shared_memory()[0]) >= 6_000_000


@linux_only
def test_a_worker_that_waits_for_room_can_be_cancelled_or_replaced():
    sizes = [1000, 200_000, 400_000, 800_000]
    loader = ShardLoader(Sized(sizes), num_workers=2, persistent_workers=True)
    next(iter(loader))
    batches = iter(loader)
    first = next(batches)
    workers_of(loader)[1].send_signal(signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="SIGKILL"):
        assert checked_sizes([first, *batches]) == sizes
    assert torch.equal(first, torch.zeros_like(first))
