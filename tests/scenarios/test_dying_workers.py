import faulthandler
import os
import signal
import subprocess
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
    cause = f"{'0xc0000005' if sys.platform == 'win32' else 'SIGSEGV'}.*not a lack of memory"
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


UNGUARDED = """
if __name__ != "__main__":
    raise SystemExit(4)  # A worker would die further down too, but only after importing torch.

import multiprocessing
from shardloader import ShardLoader, WorkerError

for method in set(multiprocessing.get_all_start_methods()) - {"fork"}:
    for nbytes in (10, 1_000_000, 20_000_000):
        try:
            list(ShardLoader([bytes(nbytes)], num_workers=1, multiprocessing_context=method))
        except WorkerError as error:
            print(error)
"""


def test_a_script_without_the_guard_is_told_so_whatever_the_size_of_its_dataset(tmp_path):
    (tmp_path / "train.py").write_text(UNGUARDED)
    command = [sys.executable, tmp_path / "train.py"]
    errors = subprocess.check_output(command, text=True, timeout=200).splitlines()
    assert len(errors) == (3 if sys.platform == "win32" else 6)
    assert all("while starting" in error and "__main__" in error for error in errors)
