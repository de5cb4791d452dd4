"""Users' subclasses keep their own lengths and names, and copies carry nothing stale."""

import copy
import pickle

import pytest
import torch
from torch.utils.data import Subset

from shardloader import GridPatches, RandomPatches, ShardDataset, ShardLoader
from tests.builders import checked_labels


def labels(dataset, **options):
    return checked_labels(ShardLoader(dataset, 4, num_workers=0, seed=0, **options))


class FirstSix(ShardDataset):
    def __len__(self):
        return 6


class Twice(ShardDataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        return super().__getitem__(index % 40)


def test_a_shorter_length_counts_everywhere(shards):
    dataset = FirstSix(shards)
    assert labels(dataset) == labels(RandomPatches(dataset, 10)) == [*range(6)]
    assert labels(GridPatches(dataset, 20_000)) == [*range(6)]
    assert dataset[-1]["label"] == 5 and labels(Subset(dataset, [-1])) == [5]
    assert set(labels(dataset, weights="balanced")) <= {*range(6)}


def test_a_shorter_length_moves_no_patch(shards):
    class FewPatches(RandomPatches):
        def __len__(self):
            return 4

    def origins(kind):
        loader = ShardLoader(kind(ShardDataset(shards), 10), 4, num_workers=0, seed=0)
        return next(iter(loader))["origin"]

    assert torch.equal(origins(FewPatches), origins(RandomPatches))


def test_a_subset_may_reach_all_of_a_longer_length(shards):
    assert labels(Subset(Twice(shards), [1, 70, -1])) == [1, 30, 39]


def test_a_subclass_may_use_the_names_augment_and_table_for_its_own_ends(shards):
    class Flagged(ShardDataset):
        def __init__(self, path):
            self.table = "mine"
            super().__init__(path)
            self.augment = True

    class Negated(RandomPatches):
        def augment(self, sample):
            return -sample["label"]

        def __getitem__(self, index):
            return self.augment(super().__getitem__(index))

    dataset = Flagged(shards)
    assert (labels(dataset), dataset.table) == ([*range(40)], "mine")
    assert labels(dataset.where(label=3)) == [3]
    assert Negated(dataset, 10)[2] == -2
    with pytest.raises(TypeError, match="Give an Augment"):
        Negated(dataset, 10, augment=print)
    plain = ShardDataset(shards)
    plain.augment = print
    with pytest.raises(TypeError, match="Give an Augment"):
        plain[0]


def test_a_transform_that_was_replaced_is_not_pickled(shards):
    dataset = ShardDataset(shards, transform=lambda sample: sample)
    loader = ShardLoader(RandomPatches(Subset(dataset, [4, 2]), 10), num_workers=0)
    dataset.transform = None
    assert checked_labels(pickle.loads(pickle.dumps(loader))) == [4, 2]


def test_a_transform_that_copies_its_sample_copies_no_other(shards):
    def copied_bytes(sample):
        return copy.deepcopy(sample["image"]).untyped_storage().nbytes() - sample["image"].nbytes

    loader = ShardLoader(shards, 8, num_workers=0, transform=copied_bytes)
    assert not torch.cat(list(loader)).any()
