"""Whose random numbers agree, whose differ, and what a sampler yields."""

import logging
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

from shardloader import ShardLoader

GENERATORS = {
    "numpy": lambda: np.random.default_rng(0),
    "legacy numpy": lambda: np.random.RandomState(0),
    "python": lambda: random.Random(0),
    "torch": lambda: torch.Generator().manual_seed(0),
}


class Drawing:
    def __init__(self, generator, use="draw"):
        self.generator, self.use = generator, use

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if self.use == "never":
            return 0.0
        if self.use == "seed each sample":
            self.seed(index + 1)
        if isinstance(self.generator, torch.Generator):
            return torch.rand((), generator=self.generator).item()
        return self.generator.random()

    def seed(self, seed):
        if isinstance(self.generator, np.random.Generator):
            self.generator = np.random.default_rng(seed)
        else:
            getattr(self.generator, "manual_seed", self.generator.seed)(seed)


def seed_the_dataset(worker):
    get_worker_info().dataset.seed(get_worker_info().seed % 2**32)


def draws_and_warnings(loader):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        draws = [float(batch) for _ in range(2) for batch in loader]
    return draws, [str(w.message) for w in said if "random generator" in str(w.message)]


@pytest.mark.parametrize("kind", GENERATORS)
def test_an_owned_generator_is_left_alone_and_warned_of_only_if_it_repeats(kind):
    def run(use="draw", workers=2, **options):
        dataset = Drawing(GENERATORS[kind](), use)
        return draws_and_warnings(ShardLoader(dataset, num_workers=workers, **options))

    draws, (warning,) = run()
    alone = Drawing(GENERATORS[kind]())
    assert draws == [value for value in [alone[0] for _ in range(4)] for _ in range(2)] * 2
    assert "worker_init_fn" in warning
    draws, said = run(worker_init_fn=seed_the_dataset)
    assert (len(set(draws)), said) == (16, [])
    assert run("never")[1] == run("seed each sample")[1] == []


def test_one_worker_is_warned_of_when_its_second_epoch_repeats_the_first():
    dataset = Drawing(np.random.default_rng())
    assert len(draws_and_warnings(ShardLoader(dataset, num_workers=1))[1]) == 1
    assert not draws_and_warnings(ShardLoader(dataset, num_workers=1, persistent_workers=True))[1]


class Noise:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(()).item(), torch.initial_seed()


def test_on_several_ranks_only_the_loaders_own_order_has_a_fixed_default_seed(caplog):
    def noise(seed, **options):
        torch.manual_seed(seed)
        loader = ShardLoader(Noise(), 4, rank=0, world_size=2, **options)
        return torch.cat([values for values, _ in loader]).tolist()

    assert noise(1, sampler=range(4)) == noise(1, sampler=range(4)) != noise(2, sampler=range(4))
    with caplog.at_level(logging.INFO, "shardloader"):
        assert noise(1) == noise(2)
    assert "The seed is 0, the default on several ranks" in caplog.text


class BaseSeed(IterableDataset):
    def __iter__(self):
        yield get_worker_info().seed - get_worker_info().id


def test_a_streams_base_seed_agrees_across_ranks_and_changes_with_the_epoch(monkeypatch):
    def seeds(rank):
        monkeypatch.setenv("RANK", rank)
        torch.manual_seed(0)
        loader = ShardLoader(BaseSeed(), None, num_workers=2)
        return [*loader, *loader]

    monkeypatch.setenv("WORLD_SIZE", "2")
    first, _, second, _ = found = seeds("0")
    assert found == seeds("1") == [first, first, second, second]
    assert first != second


class Refilling:
    def __init__(self, buffer):
        self.buffer = buffer

    def __iter__(self):
        for first in range(0, 8, 2):
            self.buffer[0], self.buffer[1] = first, first + 1
            yield self.buffer


@pytest.mark.parametrize("buffer", [[0, 0], np.zeros(2, int), torch.zeros(2, dtype=int)])
@pytest.mark.parametrize("role", ["sampler", "batch_sampler"])
def test_what_a_sampler_yields_is_read_before_it_changes(buffer, role):
    batch_size = None if role == "sampler" else 1
    loader = ShardLoader(torch.arange(8), batch_size, **{role: Refilling(buffer)})
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize("workers", [0, 2])
def test_shuffle_switches_a_datapipes_shuffler_as_under_the_stock_loader(workers):
    def epoch(kind, shuffle):
        pipe = IterableWrapper(range(50)).shuffle().sharding_filter()
        return list(kind(pipe, None, shuffle, num_workers=workers))

    assert epoch(ShardLoader, False) == epoch(DataLoader, False) == [*range(50)]
    shuffled = epoch(ShardLoader, True)
    assert shuffled != sorted(shuffled) == [*range(50)]
