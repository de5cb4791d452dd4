"""Threads, signal handlers and forked children get right batches, or a clear error."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardloader import ShardLoader
from shardloader.loading import guard
from tests.builders import Numbered, checked_labels
from tests.scenarios.running import assert_all_end, linux_only, run, workers_of

workers = pytest.mark.parametrize("workers", [0, 2])


class Flag:
    """An event between processes that has no lock, so that a signal handler may set it."""

    def __init__(self):
        self.shared = multiprocessing.RawValue("b")

    def set(self):
        self.shared.value = 1

    def wait(self, seconds):
        deadline = time.monotonic() + seconds
        while not self.shared.value and time.monotonic() < deadline:
            time.sleep(0.005)
        return bool(self.shared.value)


class Gated(Numbered):
    """Sample `gated` says that it has been reached, and then waits for `go`."""

    def __init__(self, gated, length=40):
        super().__init__(length)
        self.gated, self.reached, self.go = gated, Flag(), Flag()

    def __getitem__(self, index):
        if index == self.gated:
            self.reached.set()
            self.go.wait(60)
        return super().__getitem__(index)


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


@workers
def test_threads_that_share_an_iterator_get_each_batch_once(eager_switching, workers):
    loader = ShardLoader(Numbered(300), 2, num_workers=workers)
    batches = iter(loader)

    def consume(_):
        labels = []
        for batch in batches:
            labels += checked_labels([batch])
            assert loader.state_dict()["delivered"] >= len(labels) <= loader.stats().samples
        return labels

    with ThreadPoolExecutor(3) as threads:
        shares = list(threads.map(consume, range(3)))
    assert sorted(label for share in shares for label in share) == [*range(300)]


def test_close_from_another_thread_ends_a_wait():
    dataset = Gated(0)
    loader = ShardLoader(dataset, num_workers=1)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(list, loader)
        assert dataset.reached.wait(60)
        processes = workers_of(loader)
        loader.close()
        with pytest.raises(RuntimeError, match="closed"):
            waiting.result()
    assert_all_end(processes)


def test_close_does_not_wait_for_user_code_stuck_in_another_thread(monkeypatch, shared_memory):
    monkeypatch.setattr(guard, "_CLOSE_SECONDS", 0.01)
    dataset = Gated(0)
    loader = ShardLoader(dataset)
    with ThreadPoolExecutor(1) as thread:
        stuck = thread.submit(list, loader)
        assert dataset.reached.wait(60)
        loader.close()
        assert not stuck.done()
        dataset.go.set()
        with pytest.raises(RuntimeError, match="closed"):
            stuck.result()
    assert not shared_memory()


def test_a_daemon_thread_that_still_takes_batches_at_exit_is_told_so(tmp_path):
    body = """
        import threading, weakref
        weakref.finalize(sys, lambda: thread.join(30))  # At exit, it runs after later ones.
        loader, started = ShardLoader(Numbered(10**6), num_workers=1), threading.Event()
        def consume():
            try:
                for _ in loader:
                    started.set()
            except RuntimeError as error:
                say(error)
        thread = threading.Thread(target=consume, daemon=True)
        thread.start()
        started.wait()
    """
    assert "is closed" in run(body, None, tmp_path)


@pytest.fixture
def interrupt():
    """Runs `action` in a signal handler while the loader waits for the dataset's gated sample."""

    def arrange(dataset, action):
        def handler(*_):
            try:
                action()
            finally:
                dataset.go.set()

        def send():
            dataset.reached.wait(60)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

        signal.signal(signal.SIGUSR1, handler)
        threading.Thread(target=send).start()

    before = signal.getsignal(signal.SIGUSR1)
    yield arrange
    signal.signal(signal.SIGUSR1, before)


@linux_only
@workers
def test_a_signal_handler_can_checkpoint_and_is_refused_what_would_corrupt(interrupt, workers):
    dataset, states, refusals = Gated(0), [], []
    loader = ShardLoader(dataset, 4, num_workers=workers)
    batches = iter(loader)

    def checkpoint():
        states.append((loader.state_dict()["delivered"], loader.stats().batches, len(loader)))
        for call in (lambda: next(batches), lambda: loader.set_epoch(3), lambda: list(loader)):
            with pytest.raises(RuntimeError, match="signal handler") as refusal:
                call()
            refusals.append(refusal)

    interrupt(dataset, checkpoint)
    assert checked_labels(batches) == [*range(40)]
    assert (states, len(refusals)) == ([(0, 0, 10)], 3)


@linux_only
@workers
def test_close_from_a_signal_handler_ends_the_pass(interrupt, shared_memory, workers):
    others = set(multiprocessing.active_children())
    dataset = Gated(0)
    loader = ShardLoader(dataset, 4, num_workers=workers)
    interrupt(dataset, loader.close)
    with pytest.raises(RuntimeError, match="closed"):
        list(loader)
    assert set(multiprocessing.active_children()) <= others and not shared_memory()


def check_later(batch, go, expected):
    torch.set_num_threads(1)  # The parent's threads do not exist after a fork.
    go.wait(60)
    os._exit(0 if checked_labels([batch]) == expected else 1)


@linux_only
@workers
def test_a_batch_that_a_forked_child_holds_stays_intact(source, workers):
    fork = multiprocessing.get_context("fork")
    loader = ShardLoader(source, 2, num_workers=workers, persistent_workers=True)
    go, children = Flag(), []
    for step, batch in enumerate(loader):
        if step % 4 == 1:
            children.append(
                fork.Process(target=check_later, args=(batch, go, [2 * step, 2 * step + 1]))
            )
            children[-1].start()
    del batch
    assert checked_labels(loader) == [*range(40)]
    copied = loader.stats().copied
    go.set()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 5
    assert checked_labels(loader) == [*range(40)]
    assert loader.stats().copied == copied  # Their slots are back in the ring.


@linux_only
def test_a_forked_childs_batch_outlives_the_loader(shards):
    fork = multiprocessing.get_context("fork")
    with ShardLoader(shards, 2, num_workers=0, sampler=[5, 6]) as loader:
        child = fork.Process(target=check_later, args=(*loader, go := Flag(), [5, 6]))
        child.start()
    go.set()
    child.join()
    assert child.exitcode == 0


def test_without_in_order_a_slow_sample_holds_nobody_up():
    dataset = Gated(0)
    loader = ShardLoader(dataset, num_workers=2, in_order=False, persistent_workers=True)
    batches = iter(loader)
    early = checked_labels(next(batches) for _ in range(30))
    assert 0 not in early
    state = loader.state_dict()
    dataset.go.set()
    assert sorted(early + checked_labels(batches)) == sorted(checked_labels(loader)) == [*range(40)]
    assert not state["resumable"] and loader.state_dict()["resumable"]
    with pytest.warns(UserWarning, match="in_order=False"):
        loader.load_state_dict(state)
