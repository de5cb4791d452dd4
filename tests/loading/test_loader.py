"""Passes, order, leases and memory, on shards and on a user's dataset alike."""

import io
import pickle
import random

import numpy as np
import pytest
import torch
import zmq
from torch.utils.data import Subset

from shardloader import FormatError, ShardDataset, ShardLoader
from shardloader.ring.pages import can_reserve_late
from tests.builders import Numbered, assert_same, checked_labels, numbered_shards, write_shards
from tests.conversion.faults import wait_until
from tests.scenarios.running import bytes_in_use

workers = pytest.mark.parametrize("workers", [0, 2])


def noise():
    return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])


def add_noise(sample):
    return {"noise": noise()}


@workers
def test_each_pass_is_a_new_shuffle_of_every_sample(source, workers):
    loader = ShardLoader(source, 6, True, num_workers=workers)
    first, second = checked_labels(loader), checked_labels(loader)
    assert sorted(first) == sorted(second) == [*range(40)]
    assert first != second
    assert len(loader) == 7


def test_order_depends_only_on_seed_and_epoch(shards):
    def epochs(source, batch_size, workers, seed=3):
        loader = ShardLoader(source, batch_size, True, num_workers=workers, seed=seed)
        return [checked_labels(loader) for _ in range(3)]

    expected = epochs(shards, 4, 0)
    assert epochs(shards, 7, 3) == epochs(Numbered(), 5, 1) == expected != epochs(shards, 4, 0, 4)
    loader = ShardLoader(shards, 4, True, num_workers=2, seed=3)
    for epoch in (2, 0, 0, 1):
        loader.set_epoch(epoch)
        assert checked_labels(loader) == expected[epoch]


def test_the_default_seed_follows_torch_or_the_generator(shards):
    def order(seed, **options):
        torch.manual_seed(seed)
        return checked_labels(ShardLoader(shards, 8, True, num_workers=0, **options))

    assert order(1) == order(1) != order(2)
    assert order(1, generator=torch.Generator().manual_seed(5)) == order(5)


def test_augmentation_is_the_same_for_any_worker_count_and_new_in_each_batch(shards):
    def draws(workers, **options):
        loader = ShardLoader(shards, 4, num_workers=workers, seed=1, transform=add_noise, **options)
        return torch.cat([batch["noise"] for _ in range(2) for batch in loader])

    alone = draws(0)
    assert torch.equal(alone, draws(2))
    assert len(alone.unique()) == alone.numel()
    assert not torch.isin(draws(0, rank=1, world_size=2, distributed=False), alone).any()


def test_the_training_process_keeps_its_generators(shards):
    def after(action):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        action()
        return noise()

    loader = ShardLoader(shards, 4, True, num_workers=0, transform=add_noise)
    assert torch.equal(after(lambda: list(loader)), after(lambda: None))


@workers
def test_an_unfinished_pass_keeps_its_position_and_the_next_is_a_new_epoch(source, workers):
    loader = ShardLoader(source, 4, True, num_workers=workers, seed=0)
    older = iter(loader)
    next(older)
    iter(loader)  # Not a pass until its first next().
    next(older)
    assert loader.state_dict()["delivered"] == 8
    reference = ShardLoader(Numbered(), 4, True, seed=0)
    reference.set_epoch(1)
    assert checked_labels(loader) == checked_labels(reference)
    with pytest.raises(RuntimeError, match="newer pass"):
        next(older)


@pytest.mark.skipif(not can_reserve_late(), reason="needs Linux 5.14")
def test_the_next_epoch_is_read_before_it_is_asked_for(tmp_path, shared_memory):
    folder, batch_bytes = numbered_shards(tmp_path / "s", 8), 8 * 80_000
    loader = ShardLoader(folder, 8, True, num_workers=1, prefetch_factor=3)
    (first_epoch,) = loader
    # The ring takes memory as it is written. Once a third batch has begun, the second is whole.
    wait_until(lambda: bytes_in_use(shared_memory()[0]) > 2.5 * batch_bytes)
    with open(shard := folder / "00000.arrow", "r+b") as file:
        sevens = np.full(20_000, 7, np.float32).tobytes()
        file.seek(shard.read_bytes().index(sevens))
        file.write(bytes(len(sevens)))
    assert sorted(checked_labels(loader)) == sorted(checked_labels([first_epoch])) == [*range(8)]


@pytest.mark.parametrize("as_tuple", [False, True])
def test_tiny_batches_made_in_runs_equal_those_made_one_by_one(tmp_path, as_tuple):
    samples = [
        {"key": str(i), "x": np.full((2, 3), i, "u2"), "y": i, "z": i / 7} for i in range(300)
    ]
    folder = write_shards(tmp_path / "s", samples, per_shard=70)
    dataset = ShardDataset(folder, dtype={"z": torch.bfloat16}, as_tuple=as_tuple)

    def epochs(**options):
        loader = ShardLoader(Subset(dataset, range(5, 300)), 64, True, seed=0, **options)
        peeked = next(iter(loader))
        batches = [peeked, *(batch for _ in range(9) for batch in loader)]
        assert loader.stats().copied == loader.stats().batches == 46
        return batches

    one_by_one = epochs(num_workers=1, slot_size="1MB")
    assert_same(epochs(), one_by_one)
    assert_same(epochs(num_workers=2), one_by_one)


@workers
def test_a_damaged_sample_among_tiny_batches_can_be_skipped(tmp_path, workers):
    samples = [{**one, "note": f"note{one['label']}"} for one in Numbered(width=2)]
    folder = write_shards(tmp_path / "s", samples)
    path = folder / "00001.arrow"
    path.write_bytes(path.read_bytes().replace(b"note17", b"\xffote17"))
    assert checked_labels(ShardLoader(folder, 4, num_workers=workers, on_error="skip")) == [
        *range(17),
        *range(18, 40),
    ]
    batches = iter(ShardLoader(folder, 4, num_workers=workers))
    assert checked_labels(next(batches) for _ in range(4)) == [*range(16)]
    with pytest.raises(FormatError, match=r"(?s)00001\.arrow.*sample 17"):
        next(batches)
    assert checked_labels(batches) == [*range(20, 40)]


def test_a_users_sampler_is_not_touched_before_its_pass(shards):
    class Counting:
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter(range(8))

    loader = ShardLoader(shards, 4, sampler=(sampler := Counting()), num_workers=2)
    batches = iter(loader)
    assert sampler.passes == 0
    assert checked_labels(batches) == [*range(8)]
    assert sampler.passes == 1


@workers
def test_batches_kept_at_random_are_never_overwritten(source, workers):
    loader = ShardLoader(source, 2, True, num_workers=workers, persistent_workers=True)
    rng, kept = random.Random(0), []
    for _ in range(15):
        for batch in loader:
            kept.append((batch["image"][1, 5:].numpy(), batch["label"][1].item()))
            assert all((view == label).all() for view, label in kept)
            while kept and rng.random() < 0.5:
                kept.pop(rng.randrange(len(kept)))
            if rng.random() < 0.05:
                break
    assert loader.stats().lent > 5 and loader.stats().copied > 5


@workers
def test_an_ordinary_loop_that_keeps_labels_copies_no_batch(shards, workers):
    loader = ShardLoader(shards, 2, num_workers=workers)
    labels = [batch["label"] for batch in loader]
    assert torch.cat(labels).tolist() == [*range(40)]
    assert (loader.stats().lent, loader.stats().copied) == (20, 0)


@workers
def test_a_tensors_storage_holds_only_its_field(source, workers):
    batch = list(ShardLoader(source, 4, num_workers=workers))[1]
    for tensor in (batch["image"], batch["label"]):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    torch.save(batch["label"], file := io.BytesIO())
    assert file.tell() < 3000


@workers
def test_batches_stay_valid_after_close(source, workers):
    with ShardLoader(source, 4, num_workers=workers) as loader:
        batches = iter(loader)
        kept = [next(batches) for _ in range(3)]
    loader.close()
    assert checked_labels(kept) == [*range(12)]
    assert loader.stats().arena_bytes > 0
    for ended in (batches, iter(loader)):
        with pytest.raises(RuntimeError, match="closed"):
            next(ended)


def test_memory_limit_shrinks_the_arena_or_says_what_is_needed(source):
    loader = ShardLoader(source, 4, num_workers=3, memory_limit="700kB")
    assert checked_labels(loader) == [*range(40)]
    assert 0 < loader.stats().arena_bytes <= 700_000
    with pytest.raises(ValueError, match=r"two batches need 6[45]\d{4} bytes"):
        next(iter(ShardLoader(source, 4, num_workers=1, memory_limit=600_000)))


def test_with_workers_the_training_process_never_reads_a_sample():
    class Watched(Numbered):
        touched = False

        def __getitem__(self, index):
            self.touched = True
            return index

    if "fork" not in torch.multiprocessing.get_all_start_methods():
        pytest.skip("a local class needs fork")
    loader = ShardLoader(dataset := Watched(), 4, num_workers=1, multiprocessing_context="fork")
    assert len(list(loader)) == 10
    assert not dataset.touched


def test_the_default_worker_count_fits_the_batch_and_the_local_ranks(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "shardloader.loading.order.ranks.usable_cores", lambda sharers: 12 // sharers
    )
    assert ShardLoader(numbered_shards(tmp_path / "tiny", width=8), 32).num_workers == 0
    assert ShardLoader(Numbered(), 32).num_workers == 0
    assert ShardLoader(shards, 32, transform=add_noise).num_workers == 12
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert ShardLoader(shards, 32).num_workers == 3


def test_loopback_tcp_with_curve_serves_where_ipc_is_missing(shards, monkeypatch):
    monkeypatch.setattr(zmq, "has", lambda feature: feature != "ipc")
    assert checked_labels(ShardLoader(shards, 4, num_workers=2)) == [*range(40)]


def test_a_transform_that_was_replaced_is_not_pickled_with_the_loader(shards):
    data = ShardDataset(shards, transform=lambda sample: sample)
    loader = ShardLoader(data, 4, num_workers=0)
    data.transform = None
    assert checked_labels(pickle.loads(pickle.dumps(loader))) == [*range(40)]


def test_a_running_loader_can_be_pickled_for_another_process(shards):
    loader = ShardLoader(shards, 4, True, num_workers=1)
    list(loader)
    assert checked_labels(pickle.loads(pickle.dumps(loader))) == checked_labels(loader)


@workers
def test_an_epoch_without_batches_ends_at_once(shards, workers):
    assert list(ShardLoader(shards, 64, drop_last=True, num_workers=workers)) == []
    assert list(ShardLoader([], 4, True, num_workers=workers)) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"num_workers": -1}, "num_workers is -1"),
        ({"shuffle": True, "sampler": [0]}, "mutually exclusive"),
        ({"batch_size": 2, "batch_sampler": [[0]]}, "mutually exclusive"),
        ({"memory_limit": "lots"}, "'lots' is not a positive size"),
        ({"on_error": "ignore"}, "'raise' or 'skip'"),
        ({"weights": [1, 2]}, "40 samples"),
        ({"weights": [-1] * 40}, r"weights\[0\] is -1"),
        ({"timeout": 1, "num_workers": 0}, "timeout"),
        ({"device": "cuda:99"}, "cuda devices"),
        ({"fields": ["image"]}, "only when the source is a path"),
    ],
)
def test_wrong_arguments_are_refused_at_once(shards, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ShardLoader(ShardDataset(shards), **options)
