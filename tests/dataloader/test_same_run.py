"""Whatever a program can see of a DataLoader is the same with and without the patch."""

import gc
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from itertools import islice
from multiprocessing.reduction import ForkingPickler

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

from shardloader import patch_dataloader
from shardloader.ring import arena
from tests.builders import Numbered, assert_same, checked_labels
from tests.scenarios.running import assert_all_end, linux_only

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="workers inherit local objects")


def draws():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


def both_ways(program):
    """Asserts that `program` gives the same, and leaves the generators the same."""

    def seeded():
        random.seed(1), np.random.seed(2), torch.manual_seed(3)
        return program(), draws()

    stock, patch = seeded(), patch_dataloader()
    try:
        ours = seeded()
    finally:
        patch.undo()
    assert_same(ours, stock)
    return ours[0]


class Augmented:
    def __len__(self):
        return 13

    def __getitem__(self, index):
        worker = get_worker_info()
        assert worker.dataset is self
        about = worker.id, worker.num_workers, worker.seed, torch.initial_seed()
        return {"index": index, "draws": draws(), "worker": about, "image": torch.rand(20_000)}


class Stream(IterableDataset):
    """Its workers' parts differ in length."""

    def __iter__(self):
        first = draws()
        return ([first, draws(), n] for n in range(1 + 5 * get_worker_info().id))


class SharesTheGenerator:
    """Each index depends on what the training loop has drawn before it."""

    def __iter__(self):
        return (int(torch.randint(13, ())) for _ in range(17))


def reseed(worker):
    np.random.seed(np.random.randint(1000) + worker)


def two_epochs(loader, first_ends_after=None):
    """With a draw after each batch, as dropout makes."""
    return [
        [(batch, draws()) for batch in islice(loader, batches)]
        for batches in (first_ends_after, None)
    ]


@settings(max_examples=30 if sys.platform == "linux" else 3)  # A spawned worker takes seconds.
@given(
    order=st.sampled_from(["shuffle", "generator", "sampler", "lists", "unbatched"]),
    workers=st.integers(1, 3),
    prefetch=st.integers(1, 3),
    persistent=st.booleans(),
    init=st.sampled_from([None, reseed]),
    breaks_after=st.sampled_from([None, 0, 2]),
)
def test_batches_seeds_and_generators(order, workers, prefetch, persistent, init, breaks_after):
    def program():
        orders = {
            "shuffle": {"batch_size": 2, "shuffle": True, "drop_last": True},
            "generator": {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
            "sampler": {"batch_size": 2, "sampler": SharesTheGenerator()},
            "lists": {"batch_sampler": [[3], [1, 2, 1], [0, 12]]},
            "unbatched": {"batch_size": None, "sampler": torch.randperm(13)},
        }
        options = {"prefetch_factor": prefetch, "persistent_workers": persistent, **orders[order]}
        loader = DataLoader(Augmented(), num_workers=workers, worker_init_fn=init, **options)
        return two_epochs(loader, breaks_after)

    both_ways(program)


def test_the_same_when_memory_allows_only_two_slots(monkeypatch):
    monkeypatch.setattr(arena, "available_memory", lambda: 1_000_000)
    options = {"sampler": SharesTheGenerator(), "num_workers": 3, "persistent_workers": True}
    both_ways(lambda: two_epochs(DataLoader(Augmented(), 2, **options), 1))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 4, "drop_last": True}, {"batch_size": None}]
)
def test_an_iterable_dataset(persistent, options):
    both_ways(
        lambda: two_epochs(
            DataLoader(Stream(), num_workers=3, persistent_workers=persistent, **options)
        )
    )


@pytest.mark.parametrize("persistent", [False, True])
def test_a_datapipe_is_shuffled_and_split(persistent):
    def program():
        pipe = IterableWrapper(range(12)).shuffle().sharding_filter()
        loader = DataLoader(pipe, 2, True, num_workers=2, persistent_workers=persistent)
        return [torch.cat(list(loader)).tolist() for _ in range(2)]

    first, second = both_ways(program)
    assert first != second and sorted(first) == [*range(12)]


def test_two_passes_at_once():
    def program():
        loader = DataLoader(Augmented(), 3, True, num_workers=1)
        return list(zip(loader, loader, strict=True))

    both_ways(program)


def test_types_and_strides_are_those_of_a_stock_worker():
    picture = torch.rand(200, 200, 3).permute(2, 0, 1)
    samples = [(picture, torch.ones(2), np.arange(3), "a", b"b", 1.5, True, torch.ones(0))] * 2
    samples[1] = (picture, torch.ones(2, dtype=torch.float64), *samples[0][2:])

    def program():
        (batch,) = DataLoader(samples, 2, num_workers=1)
        tensors = [part for part in batch if isinstance(part, torch.Tensor)]
        return batch, [(tensor.stride(), tensor.data_ptr() % 64) for tensor in tensors]

    both_ways(program)


@needs_fork
def test_a_collate_fn_may_keep_its_results_and_take_empty_batches():
    kept = []

    def with_the_first(samples):
        kept.append(torch.utils.data.default_collate(samples) if samples else None)
        return kept[0], kept[-1]

    def program():
        options = {"batch_sampler": [[0], [], *([n] for n in range(9))], "num_workers": 1}
        loader = DataLoader(Augmented(), collate_fn=with_the_first, **options)
        return [first["image"].clone() for first, _ in loader]

    both_ways(program)


class Handle:
    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        raise TypeError("only multiprocessing can send this")


@needs_fork
def test_what_only_multiprocessing_can_pickle_arrives():
    ForkingPickler.register(Handle, lambda handle: (Handle, (handle.number,)))
    options = {"batch_size": None, "num_workers": 1}
    both_ways(lambda: list(DataLoader([Handle(1), Handle(2)], **options)))


class Worded(Exception):
    def __str__(self):
        return "its own words"


class Raises:
    def __init__(self, error):
        self.error = error

    def __len__(self):
        return 3

    def __getitem__(self, index):
        if index == 1:
            raise self.error
        return index


def outcomes(loader):
    batches, found = iter(loader), []
    for _ in range(4):
        try:
            found.append(next(batches))
        except Exception as error:
            found.append((type(error).__qualname__, str(error).partition("\n")[0]))
    return found


@pytest.mark.parametrize(
    "error", [KeyError("k"), FileNotFoundError(2, "gone"), Worded(), StopIteration()], ids=repr
)
def test_an_error_has_the_same_type_and_the_pass_goes_on(error):
    found = both_ways(lambda: outcomes(DataLoader(Raises(error), num_workers=2)))
    assert found[1][0] == type(error).__qualname__ and found[2].item() == 2


def test_an_error_that_torch_cannot_rebuild_is_both_its_own_type_and_torchs(patched):
    error = json.JSONDecodeError("bad", "{", 1)
    with pytest.raises(RuntimeError, match=r"(?s)Caught JSONDecodeError.*__getitem__") as raised:
        list(DataLoader(Raises(error), num_workers=1))
    assert isinstance(raised.value, json.JSONDecodeError) and raised.value.pos == 1


@needs_fork
def test_an_error_in_worker_init_fn():
    def program():
        return outcomes(DataLoader([1], num_workers=1, worker_init_fn=lambda _: 1 / 0))[0]

    assert both_ways(program)[0] == "ZeroDivisionError"


@needs_fork
def test_a_time_out_is_a_runtime_error_and_never_looks_like_the_end(patched):
    batches = iter(DataLoader([1], num_workers=1, timeout=0.1, collate_fn=lambda _: time.sleep(9)))
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    with pytest.raises(RuntimeError, match=r"Call iter\(loader\) again"):
        next(batches)


class Pinnable:
    def __init__(self, samples):
        self.samples, self.pinned_by = samples, None

    def pin_memory(self):
        self.pinned_by = threading.current_thread() is threading.main_thread()
        return self


@needs_fork
def test_pin_memory_is_torchs_own_and_off_the_training_thread(monkeypatch):
    for name, result in (
        ("is_available", True),
        ("current_accelerator", torch.device("cuda")),
        ("current_device_index", 0),
        ("set_device_index", None),
    ):
        monkeypatch.setattr(torch.accelerator, name, lambda *_, result=result, **__: result)
    for name, result in (("is_available", True), ("current_device", 0), ("set_device", None)):
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)  # For torch 2.6.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor + 100)

    def program():
        options = {"num_workers": 2, "pin_memory": True, "persistent_workers": True}
        options["collate_fn"] = lambda samples: (samples[0]["image"], Pinnable(draws()))
        return two_epochs(DataLoader(Augmented(), 2, True, **options), 1)

    (image, pinnable), _ = both_ways(program)[1][0]
    assert image.min() >= 100 and pinnable.pinned_by is False


def test_kept_batches_stay_right_and_none_is_a_shared_segment(patched):
    loader = DataLoader(Numbered(), 2, num_workers=2)
    kept = [batch for _ in range(3) for batch in loader]
    assert checked_labels(kept) == [*range(40)] * 3
    assert not any(batch["image"].is_shared() for batch in kept)
    patched.undo()
    assert all(batch["image"].is_shared() for batch in loader)


def test_a_batch_can_be_sent_on_to_another_process(patched):
    batch = next(iter(DataLoader(Numbered(), 2, num_workers=1)))
    assert checked_labels([ForkingPickler.loads(ForkingPickler.dumps(batch))]) == [0, 1]


def test_out_of_order_every_batch_comes_once(patched):
    loader = DataLoader(Numbered(), 3, num_workers=3, in_order=False)
    assert sorted(checked_labels(loader)) == [*range(40)]


@linux_only
def test_a_dead_worker_is_replaced_and_only_its_draws_differ(patched):
    batches = iter(DataLoader(Augmented(), num_workers=2))
    first = next(batches)
    os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="SIGKILL.*replaced"):
        assert [batch["index"].item() for batch in (first, *batches)] == [*range(13)]


@needs_fork
def test_persistent_workers_start_again_after_ctrl_c(patched):
    def interrupt_once(samples):
        if samples == [0] and not asked.value:
            asked.value = 1
            time.sleep(0.3)
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(0.3)
        return samples

    asked = multiprocessing.Value("i", 0)
    loader = DataLoader(range(3), num_workers=1, persistent_workers=True, collate_fn=interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    assert list(loader) == [[0], [1], [2]]


@linux_only
def test_workers_end_with_their_iterator_and_idle_loaders_hold_next_to_nothing(patched):
    gc.collect()
    me = psutil.Process()
    descriptors, others = me.num_fds(), set(me.children())
    loaders = [DataLoader(Numbered(), 2, num_workers=1) for _ in range(12)]
    for loader in loaders:
        batches = iter(loader)
        next(batches)
        workers = set(me.children()) - others
        del batches
        assert len(workers) == 1
        assert_all_end(workers)
    assert me.num_fds() <= descriptors + 2
    del loaders, loader
    assert me.num_fds() <= descriptors


@needs_fork
@pytest.mark.parametrize("channels", [1, 3])
def test_a_memory_format_and_odd_arrays_survive(channels):
    def collate(_):
        frozen = np.arange(4)
        frozen.flags.writeable = False
        images = torch.ones(2, 9, 9, channels).permute(0, 3, 1, 2)
        return images, frozen, np.arange(900, dtype=">f4")

    def program():
        ((images, frozen, swapped),) = DataLoader([0], num_workers=1, collate_fn=collate)
        return images.detach_().stride(), frozen.flags.writeable, swapped.dtype.str

    both_ways(program)


class Corrupt(ValueError):
    pass


@needs_fork
def test_a_chained_error_keeps_its_own_type():
    def collate(_):
        raise Corrupt("mine") from ValueError("the cause")

    found = both_ways(lambda: outcomes(DataLoader([0], num_workers=1, collate_fn=collate)))
    assert found[0][0] == "Corrupt"


@needs_fork
def test_a_stream_is_closed_after_a_break(tmp_path, patched):
    class Logs(IterableDataset):
        def __iter__(self):
            with open(tmp_path / "log", "w") as log:
                log.write("begun")
                yield from range(99)

    next(iter(DataLoader(Logs(), num_workers=1)))
    assert (tmp_path / "log").read_text() == "begun"
