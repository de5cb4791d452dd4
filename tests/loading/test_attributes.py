"""ShardLoader's attributes and warnings are those that scripts know from DataLoader."""

import warnings
from itertools import chain
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, get_worker_info

from shardloader import ShardDataset, ShardLoader
from shardloader.loading import arguments
from tests.builders import assert_same, write_shards
from tests.scenarios.running import run

NUMBERS = [*range(7)]
PLAIN = """dataset batch_size num_workers collate_fn pin_memory drop_last timeout worker_init_fn
multiprocessing_context generator prefetch_factor persistent_workers pin_memory_device in_order"""


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3},
        {"batch_size": 3, "drop_last": True, "sampler": [4, 2, 6, 1]},
        {"batch_size": None, "generator": torch.Generator()},
        {"batch_sampler": [[1], [2, 0]], "num_workers": 1},
    ],
)
def test_attributes_read_as_the_stock_loaders(options):
    ours, stock = ShardLoader(NUMBERS, **options), DataLoader(NUMBERS, **options)
    assert {name for name in vars(stock) if name[0] != "_"} <= set(dir(ours))
    for name in PLAIN.split():
        assert getattr(ours, name) == getattr(stock, name), name
    assert (list(ours.sampler), len(ours.sampler)) == (list(stock.sampler), len(stock.sampler))
    if stock.batch_sampler is None:
        assert ours.batch_sampler is None
    else:
        assert list(ours.batch_sampler) == list(stock.batch_sampler)
        assert len(ours.batch_sampler) == len(stock.batch_sampler)


def test_the_samplers_foretell_this_ranks_next_pass():
    loader = ShardLoader(range(23), 4, True, rank=1, world_size=2)
    for _ in range(2):
        indices, batches = list(loader.sampler), list(loader.batch_sampler)
        assert [batch.tolist() for batch in loader] == batches
        assert list(chain(*batches)) == indices and len(indices) == len(loader.sampler)
    assert loader.batch_sampler.batch_size == 4


def test_the_default_collate_fn_pads_and_can_be_wrapped(tmp_path):
    folder = write_shards(tmp_path / "s", [{"image": torch.ones(1, n, 2).numpy()} for n in (2, 3)])
    data = Subset(ShardDataset(folder), [1, 0])
    loader = ShardLoader(data, 2, num_workers=0)
    (batch,), collate = loader, loader.collate_fn
    assert_same(collate([data[0], data[1]]), batch)
    loader.collate_fn = lambda samples: [collate(samples)]
    assert_same(list(loader), [[batch]])


def test_more_workers_than_cores_are_warned_of(monkeypatch):
    monkeypatch.setattr(arguments, "usable_cores", lambda: 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loader = ShardLoader(NUMBERS, num_workers=2)
    with pytest.warns(UserWarning, match="create 3 worker processes") as caught:
        loader.num_workers = 3
        ShardLoader(NUMBERS, num_workers=3)
    assert [one.filename for one in caught] == [__file__] * 2


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without one")
def test_pinning_that_cannot_happen_is_warned_of():
    with pytest.warns(UserWarning, match="pin_memory_device is deprecated"):
        loader = ShardLoader(NUMBERS, pin_memory=True, pin_memory_device="cuda")
    with pytest.warns(UserWarning, match="no accelerator is found"):
        list(loader)


class Four(IterableDataset):
    def __init__(self, splits):
        self.splits = splits

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(range(get_worker_info().id, 4, 2) if self.splits else range(4))


@pytest.mark.parametrize("splits", [False, True])
def test_a_stream_that_every_worker_repeats_is_warned_of_once(splits, recwarn):
    loader = ShardLoader(Four(splits), 2, num_workers=2)
    assert len(loader) == 2
    list(loader)
    assert sum("reported to be 4" in str(one.message) for one in recwarn) == (not splits)


def test_a_datapipe_with_a_lambda_reaches_a_spawned_worker():
    pytest.importorskip("dill")
    pipe = torch.utils.data.datapipes.iter.IterableWrapper(range(4)).filter(lambda n: n % 2 == 0)
    loader = ShardLoader(pipe, num_workers=1, multiprocessing_context="spawn")
    assert [batch.item() for batch in loader] == [0, 2]


def test_a_half_used_iterator_that_outlives_the_modules_is_quiet(tmp_path):
    body = """
    import shardloader.loading.guard as guard
    sys.kept = batches = iter(ShardLoader(source, 2, num_workers=0))
    next(batches)
    os.kept = guard, batches
    """
    assert run(body, None, tmp_path) == ""


def test_a_subclass_may_have_methods_and_values_of_those_names():
    class Own(ShardLoader):
        prefetch_factor = 4

        def __init__(self):
            super().__init__(NUMBERS, 7, collate_fn=self.collate_fn)

        def collate_fn(self, samples):
            return sum(samples)

        def generator(self):
            return "mine"

    assert (list(Own()), Own().generator()) == ([21], "mine")


def test_a_loader_can_be_copied_by_its_attributes_and_patched():
    first = ShardLoader(NUMBERS, 4)
    second = ShardLoader(first.dataset, first.batch_size, batch_sampler=first.batch_sampler)
    with mock.patch.object(second, "collate_fn", len):
        assert list(second) == [4, 3]
    assert_same(list(second), list(first))


def test_a_sampler_that_is_lent_to_another_loader_warns_when_it_repeats():
    other = DataLoader(NUMBERS, sampler=ShardLoader(NUMBERS, shuffle=True).sampler)
    list(other)
    with pytest.warns(UserWarning, match="same order again"):
        list(other)
