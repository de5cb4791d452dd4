"""worker_memory replaces workers that grow, and changes no batch."""

import os

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset

from shardloader import ShardLoader
from tests.builders import Numbered, assert_same, checked_labels
from tests.scenarios.running import linux_only, posix_only

MB = 1_000_000


class Leaks(Numbered):
    def __init__(self, nbytes):
        super().__init__(length=24)
        self.nbytes, self.leaked = nbytes, []

    def __getitem__(self, index):
        self.leaked.append(np.ones(self.nbytes, np.uint8))
        return {**super().__getitem__(index), "noise": torch.rand(2)}, len(self.leaked)


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_leak_is_bounded_and_the_epochs_are_unchanged(persistent, in_order):
    def two_epochs(loader):
        epochs = [sorted(loader, key=lambda batch: batch[0]["label"].item()) for _ in range(2)]
        return zip(*epochs[0], *epochs[1], strict=True)

    options = {"num_workers": 2, "persistent_workers": persistent, "in_order": in_order}
    loader = ShardLoader(Leaks(40 * MB), 1, True, seed=0, worker_memory="100MB", **options)
    batches, leaks = two_epochs(loader)
    assert_same(batches, next(two_epochs(ShardLoader(Leaks(0), 1, True, seed=0))))
    assert max(leaks) == 3
    stats = loader.stats()
    assert stats.restarts == 0 and stats.renewals >= 14
    assert 100 * MB < stats.worker_growth_bytes < 160 * MB


class Objects:
    """Reading a Python object writes its reference count, so a forked worker copies its page."""

    def __init__(self):
        self.rows = [[bytes(400) for _ in range(20_000)] for _ in range(12)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return sum(len(item) for item in self.rows[index]), os.getpid()


@linux_only
def test_copies_of_inherited_pages_count_as_growth():
    loader = ShardLoader(Objects(), num_workers=1, worker_memory="30MB")
    sizes, pids = zip(*loader, strict=True)
    assert torch.cat(sizes).tolist() == [8_000_000] * 12
    assert 3 <= len(torch.cat(pids).unique()) <= 6


@posix_only
@pytest.mark.filterwarnings("error")
def test_neither_the_ring_nor_what_worker_init_fn_loads_counts():
    dataset = Numbered(length=64, width=1_000_000)  # 4 MB each, so that the heap stays small.
    dataset.load = lambda _: setattr(dataset, "table", np.ones(150 * MB, np.uint8))
    options = {"num_workers": 1, "prefetch_factor": 40, "multiprocessing_context": "fork"}
    loader = ShardLoader(dataset, worker_init_fn=dataset.load, worker_memory="100MB", **options)
    assert checked_labels(loader) == [*range(64)]
    assert loader.stats().renewals == 0


def test_a_limit_that_one_batch_passes_is_warned_of_once():
    loader = ShardLoader(Leaks(40 * MB), 1, sampler=range(3), num_workers=1, worker_memory="10MB")
    with pytest.warns(RuntimeWarning, match="Raise worker_memory") as caught:
        assert checked_labels(batch for batch, _ in loader) == [0, 1, 2]
    # pytest.warns sets aside pyproject.toml's filter for Python's own warning about forks.
    assert len([one for one in caught if "is multi-threaded" not in str(one.message)]) == 1


def test_without_a_limit_the_stats_show_the_growth_and_advise_one():
    loader = ShardLoader(Leaks(40 * MB), 4, num_workers=1)
    list(loader)
    assert loader.stats().worker_growth_bytes > 600 * MB
    assert "Set worker_memory" in loader.stats().advice


def test_an_iterable_dataset_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="only it knows how far it has read"):
        ShardLoader(ChainDataset([]), num_workers=1, worker_memory="1GB")


@posix_only
def test_a_generator_that_worker_init_fn_seeds_does_not_repeat():
    def seed(_):
        dataset.rng = np.random.default_rng(torch.utils.data.get_worker_info().seed)

    dataset = Leaks(40 * MB)
    options = {"worker_init_fn": seed, "collate_fn": lambda _: dataset.rng.random()}
    options["multiprocessing_context"] = "fork"
    draws = list(ShardLoader(dataset, num_workers=2, worker_memory="100MB", **options))
    assert len(set(draws)) == 24
