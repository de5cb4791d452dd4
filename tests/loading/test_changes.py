"""Each pass sees the dataset as it is then, and a loader goes when its owner does."""

import gc
import multiprocessing
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, get_worker_info

from shardloader import GridPatches, RandomPatches, ShardDataset, ShardLoader
from tests.builders import Numbered, checked_labels, write_shards
from tests.scenarios.running import assert_all_end, workers_of

workers = pytest.mark.parametrize("workers", [0, 2])


class Scale:
    factor = 1

    def __call__(self, sample):
        return {"label": sample["label"] * self.factor}

    def collate(self, samples):
        return {"label": torch.stack([self(sample)["label"] for sample in samples])}


def labels(loader):
    return torch.cat([batch["label"] for batch in loader]).tolist()


@workers
@pytest.mark.parametrize("role", ["transform", "collate_fn"])
def test_an_attribute_of_the_users_code_reaches_the_next_pass(shards, workers, role):
    scale = Scale()
    code = {role: scale if role == "transform" else scale.collate}
    loader = ShardLoader(shards, 8, num_workers=workers, **code)
    for scale.factor in (1, 2, 3):
        assert labels(loader) == [scale.factor * label for label in range(40)]


def test_workers_persist_unasked_only_without_user_code(shards):
    def pids(loader):
        batches = iter(loader)
        next(batches)
        found = [worker.pid for worker in workers_of(loader)]
        list(batches)
        return found

    plain = ShardLoader(shards, 8, num_workers=1)
    assert pids(plain) == pids(plain)
    asked = ShardLoader(shards, 8, num_workers=1, transform=Scale(), persistent_workers=True)
    assert pids(asked) == pids(asked)
    unasked = ShardLoader(shards, 8, num_workers=1, transform=Scale())
    assert pids(unasked) != pids(unasked)


@workers
def test_patch_settings_and_their_subset_count_from_the_next_pass(shards, workers):
    volumes = Subset(ShardDataset(shards), list(range(16)))
    patches = RandomPatches(volumes, 10, per_volume=8)
    loader = ShardLoader(patches, 4, True, num_workers=workers)
    assert len(checked_labels(loader)) == 128
    patches.per_volume, patches.size = 2, 5
    assert (len(loader), sorted(checked_labels(loader))) == (8, sorted([*range(16)] * 2))
    volumes.indices[:] = [30, 31]
    (batch,) = loader
    assert (sorted(checked_labels([batch])), batch["image"].shape) == ([30, 30, 31, 31], (4, 5))
    assert patches[0]["label"] == 30


def test_a_change_in_mid_pass_waits_for_the_next(shards):
    patches = GridPatches(volumes := Subset(ShardDataset(shards), [0, 1, 2, 3]), 20_000)
    batches = iter(loader := ShardLoader(patches, 2, num_workers=0))
    first = next(batches)
    volumes.indices = [9]
    assert checked_labels([first, *batches]) == [0, 1, 2, 3]
    assert checked_labels(loader) == [9]


@pytest.mark.parametrize("weights", ["balanced", [1, 1, 1, 1]])
def test_a_change_in_mid_pass_does_not_reach_it_through_the_weights(shards, weights):
    subset = Subset(ShardDataset(shards), [0, 1, 2, 3])
    loader = ShardLoader(subset, 1, weights=weights, seed=0, num_workers=1)
    batches = iter(loader)
    first = next(batches)
    subset.indices = [*range(40)]
    delivered = checked_labels([first, *batches])
    assert len(delivered) == 4 and max(delivered) < 4


class Labelled(list):
    @property
    def targets(self):
        return [sample["label"] for sample in self]


@pytest.mark.parametrize("converted", [True, False])
def test_balanced_weights_follow_a_subset_that_is_reordered(tmp_path, converted):
    dataset = Labelled({"label": int(index < 100)} for index in range(1000))
    if converted:
        dataset = ShardDataset(write_shards(tmp_path / "s", dataset, per_shard=1000))
    subset = Subset(dataset, list(range(1000)))
    loader = ShardLoader(subset, 250, weights="balanced", seed=0)
    for _ in range(2):
        assert np.mean(labels(loader)) == pytest.approx(0.5, abs=0.05)
        subset.indices.reverse()


def test_given_weights_are_refused_once_the_dataset_has_another_length(shards):
    subset = Subset(ShardDataset(shards), [0, 1, 2])
    loader = ShardLoader(subset, weights=[1, 1, 1], num_workers=0)
    subset.indices = [0, 1]
    with pytest.raises(ValueError, match="3 weights, but 2 samples"):
        list(loader)


def give_a_transform(worker):
    scale = get_worker_info().dataset.transform = Scale()
    scale.factor = 5


def test_worker_init_fn_may_give_the_dataset_a_transform(shards):
    loader = ShardLoader(shards, 8, num_workers=1, worker_init_fn=give_a_transform)
    assert labels(loader) == [*range(0, 200, 5)]


def test_the_stock_loaders_attributes_count_or_are_refused():
    loader = ShardLoader[int](Numbered(4), 2)
    loader.collate_fn, loader.num_workers, loader.batch_size = len, 1, 2
    loader.multiprocessing_context = multiprocessing.get_start_method()
    assert (list(loader), loader.stats().workers) == ([2, 2], 1)
    for name in ("batch_size", "dataset", "drop_last", "batch_sampler"):
        with pytest.raises(ValueError, match=f"{name} cannot be changed"):
            setattr(loader, name, [[0]])


class Trainer:
    def __init__(self, shards, role):
        self.loader = ShardLoader(
            shards, 8, num_workers=1, persistent_workers=True, **{role: self.keep}
        )

    def keep(self, value):
        return value

    def __getstate__(self):
        return {}


@pytest.mark.parametrize("role", ["transform", "collate_fn", "worker_init_fn", "device_transform"])
def test_a_loader_is_freed_with_the_owner_of_its_code(shards, role):
    trainer = Trainer(shards, role)
    trainer.batches = iter(trainer.loader)
    next(trainer.batches)
    processes, alive = workers_of(trainer.loader), weakref.ref(trainer)
    del trainer
    gc.collect()
    assert alive() is None
    assert_all_end(processes)
