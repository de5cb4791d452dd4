import faulthandler
import os
import signal
import sys

import pytest
import torch
from torch.utils.data import IterableDataset

from shardloader import ShardDataset, ShardLoader, WorkerError, processes
from tests.builders import Numbered, assert_same
from tests.scenarios.running import posix_only, run, workers_of


def decode_natively(sample):
    if sample["label"] == 13:
        faulthandler._read_null()
    return sample


def augment(sample):
    return {**sample, "image": sample["image"] + torch.rand(()).item()}


class Transformed(Numbered):
    def __init__(self, transform):
        super().__init__()
        self.transform = transform

    def __getitem__(self, index):
        return self.transform(super().__getitem__(index))


def with_transform(source, transform):
    if isinstance(source, Numbered):
        return Transformed(transform)
    return ShardDataset(source, transform=transform)


class DyingStream(IterableDataset):
    def __iter__(self):
        yield 1
        os._exit(3)


class Unimportable(Numbered):
    def __setstate__(self, state):
        os._exit(4)


def test_the_epoch_is_unchanged_when_workers_are_killed(source):
    dataset = with_transform(source, augment)
    loader = ShardLoader(dataset, 2, True, num_workers=2, seed=0)
    batches = []
    with pytest.warns(RuntimeWarning, match="replaced"):
        for number, batch in enumerate(loader):
            batches.append(batch)
            if number in (0, 9):
                workers_of(loader)[number % 2].kill()
    assert_same(batches, list(ShardLoader(dataset, 2, True, num_workers=0, seed=0)))
    assert loader.stats().restarts == 2


@pytest.mark.filterwarnings("ignore:.*It was replaced")
def test_a_worker_that_keeps_crashing_names_signal_samples_and_stack(source):
    loader = ShardLoader(with_transform(source, decode_natively), 2, num_workers=1)
    cause = "SIGSEGV.*not a lack of memory" if sys.platform != "win32" else ""
    with pytest.raises(WorkerError, match=rf"(?s){cause}.*samples \[12, 13\].*in decode_natively"):
        list(loader)


@posix_only
def test_the_stack_is_reported_after_a_framework_has_reset_signal_handlers(shards, tmp_path):
    body = """
        import faulthandler
        from tests.scenarios.test_dying_workers import decode_natively
        faulthandler.enable()
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        try:
            list(ShardLoader(source, 2, num_workers=1, transform=decode_natively))
        except RuntimeError as error:
            say(error)
    """
    assert "in decode_natively" in run(body, shards, tmp_path)


@posix_only
@pytest.mark.parametrize(
    ("before", "now", "verdict"),
    [(2, 3, ": out of memory"), (2, 2, "from outside"), (None, None, "probably out of memory")],
)
def test_sigkill_is_told_from_out_of_memory_by_the_cgroup(monkeypatch, before, now, verdict):
    monkeypatch.setattr(processes, "oom_kills", lambda: now)
    assert verdict in processes.cause_of_death(-signal.SIGKILL, before)


def test_a_dead_worker_of_an_iterable_dataset_is_fatal():
    with pytest.raises(WorkerError, match=r"exited with code 3.*cannot be replaced"):
        list(ShardLoader(DyingStream(), num_workers=1))


def test_a_worker_that_cannot_start_ends_in_an_error():
    with pytest.raises(WorkerError, match=r"exited with code 4.*__main__"):
        list(ShardLoader(Unimportable(), num_workers=1, multiprocessing_context="spawn"))
