"""Ranks, weights and saved states, with the ranks side by side in one process."""

import json
import logging
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler, Subset

from shardloader import ShardDataset, ShardLoader
from tests.builders import Numbered, checked_labels, numbered_shards, write_shards


def ranks(source, world, batch_size, **options):
    options = {"shuffle": True, "num_workers": 0, **options}
    return [
        ShardLoader(source, batch_size, rank=r, world_size=world, **options) for r in range(world)
    ]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


class Recording(Numbered):
    def __init__(self):
        super().__init__(width=2)
        self.read = []

    def __getitem__(self, index):
        self.read.append(index)
        return super().__getitem__(index)


class Countdown:
    def __init__(self):
        self.next = 39

    def __iter__(self):
        while self.next >= 0:
            self.next -= 1
            yield self.next + 1
        self.next = 39

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


@pytest.mark.parametrize("stop", [0, 1, 3, 4, 5])
def test_an_epoch_resumed_under_another_shape_holds_each_sample_once(source, stop):
    before = ranks(source, 2, 4)
    seen = [label for loader in before for label in checked_labels(islice(loader, stop))]
    assert saved(before[0]) == saved(before[1])
    after = ranks(source, 3, 2, num_workers=int(stop == 3), seed=99)
    for loader in after:
        loader.load_state_dict(saved(before[0]))
        loader.set_epoch(0)
        seen += checked_labels(loader)
    assert sorted(seen) == [*range(40)]
    assert len(after[0]) == 7


@pytest.mark.parametrize("stop", [3, 10])
def test_a_resumed_loader_goes_on_exactly_as_the_first_would_have(source, stop):
    first = ShardLoader(source, 4, True, num_workers=2)
    batches = iter(first)
    list(islice(batches, stop))
    resumed = ShardLoader(source, 4, True, num_workers=0)
    resumed.load_state_dict(saved(first))
    assert saved(resumed) == saved(first)
    assert resumed.epoch == (stop == 10)
    if stop < 10:
        assert checked_labels(resumed) == checked_labels(batches)
    assert checked_labels(resumed) == checked_labels(first)


def test_loading_a_state_drops_what_was_prefetched(shards):
    loader = ShardLoader(shards, 4, True, num_workers=2)
    batches = iter(loader)
    next(batches)
    state, rest = saved(loader), checked_labels(batches)
    loader.load_state_dict(state)
    assert checked_labels(loader) == rest
    loader.set_epoch(0)
    assert checked_labels(loader)[4:] == rest


def test_a_state_from_other_data_is_refused_with_both_descriptions(shards, tmp_path):
    state = saved(ShardLoader(shards))
    others = [
        numbered_shards(tmp_path / "o", width=3),
        Numbered(),
        Subset(ShardDataset(shards), range(40)),
    ]
    for other in map(ShardLoader, others):
        with pytest.raises(ValueError, match=f"{state['dataset']}.*{saved(other)['dataset']}"):
            other.load_state_dict(state)
    with pytest.raises(ValueError, match=r"sequential.*shuffled"):
        ShardLoader(shards, shuffle=True).load_state_dict(state)
    with pytest.raises(ValueError, match="version 3"):
        ShardLoader(shards).load_state_dict({**state, "version": 3})


def test_a_plain_sampler_resumes_by_skipping_without_loading():
    def make(batch_size=4):
        dataset = Recording()
        loader = ShardLoader(dataset, batch_size, sampler=DistributedSampler(dataset, 2, 1))
        loader.set_epoch(3)
        return loader

    first, resumed = make(), make()
    batches = iter(first)
    next(batches), next(batches)
    resumed.load_state_dict(saved(first))
    assert checked_labels(resumed) == checked_labels(batches) == resumed.dataset.read
    assert first.sampler.epoch == 3
    with pytest.raises(ValueError, match=r"batch size 4.*batch size 2"):
        make(2).load_state_dict(saved(first))


@pytest.mark.parametrize("stop", [2, 10])
def test_a_stateful_sampler_resumes_from_what_was_delivered(shards, stop):
    first, resumed = (ShardLoader(shards, 4, sampler=Countdown(), num_workers=2) for _ in "ab")
    list(islice(first, stop))
    resumed.load_state_dict(saved(first))
    resumed.sampler.next = 5
    resumed.set_epoch(resumed.epoch)
    assert checked_labels(resumed) == [*range(39 - 4 * stop % 40, -1, -1)]


def test_resuming_a_sampler_that_cannot_repeat_itself_warns(shards):
    loader = ShardLoader(shards, 4, sampler=RandomSampler(range(40)), num_workers=0)
    next(iter(loader))
    with pytest.warns(UserWarning, match="new order"):
        loader.load_state_dict(saved(loader))


def test_balanced_weights_even_out_classes_across_ranks_and_resume(tmp_path):
    samples = [{"index": i, "label": int(i < 100)} for i in range(1000)]
    folder = write_shards(tmp_path / "s", samples, per_shard=500)

    def drawn(batches):
        return [index for batch in batches for index in batch["index"].tolist()]

    alone = drawn(ShardLoader(folder, 50, weights="balanced", seed=0))
    assert len(alone) == 1000 and 440 < sum(index < 100 for index in alone) < 560
    before, after = (ranks(folder, world, 10, weights="balanced") for world in (2, 3))
    seen = [index for loader in before for index in drawn(islice(loader, 7))]
    for loader in after:
        loader.load_state_dict(saved(before[0]))
        seen += drawn(loader)
    assert Counter(seen) == Counter(alone)
    assert set(checked_labels(ShardLoader(Numbered(), 8, weights=np.eye(40)[3]))) == {3}


def test_repeats_are_few_and_announced_or_else_counts_differ(source):
    with pytest.warns(UserWarning, match="2 samples are repeated"):
        even = [checked_labels(loader) for loader in ranks(source, 3, 1)]
    assert [len(share) for share in even] == [14] * 3
    exact = ranks(source, 3, 1, even_batches=False)
    assert [len(loader) for loader in exact] == [14, 13, 13]
    assert sorted(label for loader in exact for label in checked_labels(loader)) == [*range(40)]
    assert saved(exact[0]) == saved(exact[2])
    assert [len(loader.sampler) for loader in exact] == [14, 13, 13]


def test_ranks_are_looked_up_late_and_only_shards_split_unasked(shards, monkeypatch, caplog):
    split, whole = (ShardLoader(shards, 4, num_workers=0, distributed=d) for d in (None, False))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (len(split), len(whole), len(ShardLoader(shards, 4, sampler=range(40)))) == (5, 10, 10)
    with caplog.at_level(logging.INFO, "shardloader"):
        list(split), list(split)
    assert len(caplog.records) == 1
    assert split.state_dict()["seed"] == 0
    with pytest.raises(ValueError, match="distributed=True"):
        len(ShardLoader(Numbered(), 4))
    assert len(ShardLoader(Numbered(), 4, distributed=True)) == 5


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_peek_under_several_ranks_warns_unless_the_epoch_is_set(shards):
    loader = ranks(shards, 2, 4)[0]
    next(iter(loader))
    loader.set_epoch(0)
    next(iter(loader))
    with pytest.warns(UserWarning, match="left unfinished"):
        next(iter(loader))


def test_the_last_of_1024_ranks_reads_and_resumes_a_billion_samples():
    first, resumed = (ShardLoader(range(10**9), 8, True, rank=1023, world_size=1024) for _ in "ab")
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(saved(first))
    assert torch.equal(next(iter(resumed)), next(batches))
    resumed.load_state_dict({**saved(first), "delivered": 10**9 - 8192})
    assert [len(batch) for batch in resumed] == [8]
