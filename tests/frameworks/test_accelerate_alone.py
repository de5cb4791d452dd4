"""for_accelerate in a single process."""

import gc
from importlib import metadata

import pytest
from torch.utils.data import BatchSampler, DataLoader

from shardloader import ShardLoader, ShardLoaderError, for_accelerate
from tests.builders import assert_same
from tests.scenarios.running import assert_all_end, workers_of

accelerate = pytest.importorskip("accelerate")
NUMBERS = [*range(7)]


@pytest.fixture
def accelerator():
    return accelerate.Accelerator(cpu=True)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3},
        {"batch_size": 3, "drop_last": True},
        {"batch_size": 2, "sampler": [5, 1, 3]},
        {"batch_sampler": BatchSampler(range(5), 2, False)},
        {"batch_sampler": [[0, 1], [2], [3, 4, 5]]},
        {"batch_size": None},
    ],
    ids=["plain", "drop_last", "sampler", "batch sampler", "lists", "unbatched"],
)
@pytest.mark.parametrize("skipped", [0, 1, 9])
def test_skipping_leaves_the_stock_loaders_batches(accelerator, options, skipped):
    loader = for_accelerate(accelerator, ShardLoader(NUMBERS, **options))
    stock = list(DataLoader(NUMBERS, **options))
    rest = accelerator.skip_first_batches(loader, skipped)
    assert len(rest) == len(stock[skipped:])
    assert_same(list(rest), stock[skipped:])
    assert_same(list(loader), stock)


def test_what_cannot_work_says_what_to_do(accelerator):
    loader = for_accelerate(accelerator, ShardLoader(NUMBERS))
    assert for_accelerate(accelerator, loader) is accelerator.prepare(loader) is loader
    with pytest.raises(AttributeError, match=r"loader\.skip_first_batches"):
        accelerate.skip_first_batches(loader, 1)
    with pytest.raises(TypeError, match="not a DataLoader"):
        for_accelerate(accelerator, DataLoader(NUMBERS))


def test_the_accelerator_does_not_keep_a_dropped_loaders_workers(accelerator, shards, tmp_path):
    loader = for_accelerate(accelerator, ShardLoader(shards, 8, num_workers=1))
    assert len(list(loader)) == 5
    workers = workers_of(loader.loader)
    del loader
    gc.collect()
    assert_all_end(workers)
    accelerator.save_state(tmp_path)
    assert not list(tmp_path.glob("shardloader*"))


def test_an_accelerate_that_is_too_old_is_named_with_the_command(accelerator, monkeypatch):
    monkeypatch.setattr(metadata, "version", {"accelerate": "1.5.2"}.get)
    with pytest.raises(ShardLoaderError, match=r'1\.5\.2.*pip install "accelerate>=1\.6"'):
        for_accelerate(accelerator, ShardLoader(NUMBERS))
