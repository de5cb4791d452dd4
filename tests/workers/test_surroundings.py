"""Workers among signals, limits and odd file systems. Each job is a fork, so imports are free."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings

import psutil
import pytest
import torch

from shardloader import ShardLoader, WorkerError
from shardloader.workers import channel, pool
from tests.scenarios.running import assert_all_end

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and sets Linux's limits")


def in_a_job(function, *arguments):
    """The result of `function` in a process, and a process group, of its own."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def job():
        os.setsid()
        torch.set_num_threads(1)
        try:
            theirs.send((function(*arguments), None))
        except BaseException:
            theirs.send((None, traceback.format_exc()))

    process = context.Process(target=job)
    process.start()
    theirs.close()
    try:
        assert ours.poll(120), "the job hangs"
        result, error = ours.recv()
        assert not error, error
        process.join(60)
        assert process.exitcode == 0
        return result
    finally:
        process.kill()
        process.join()


def forking(dataset=range(8), **options):
    return ShardLoader(dataset, num_workers=2, multiprocessing_context="fork", **options)


def numbers(batches):
    return [int(batch) for batch in batches]


def test_workers_may_wait_for_each_other_as_they_start():
    barrier = multiprocessing.get_context("fork").Barrier(2)
    assert numbers(forking(worker_init_fn=lambda _: barrier.wait(60))) == [*range(8)]


@pytest.mark.parametrize(
    ("name", "handled_before_start"),
    [
        ("SIGUSR1", True),
        ("SIGUSR2", False),
        ("SIGHUP", False),
        ("SIGTERM", True),
        ("SIGXCPU", True),
    ],
)
def test_a_signal_to_the_whole_job_is_handled_by_the_script_alone(
    name, handled_before_start, tmp_path
):
    def checkpoint(*_):
        (tmp_path / str(os.getpid())).touch()

    def job():
        number = getattr(signal, name)
        if handled_before_start:
            signal.signal(number, checkpoint)
        loader = forking(range(20))
        batches = iter(loader)
        seen = [next(batches)]
        signal.signal(number, checkpoint)
        os.killpg(0, number)
        return numbers([*seen, *batches]), loader.stats().restarts, os.getpid()

    seen, restarts, pid = in_a_job(job)
    assert (seen, restarts) == ([*range(20)], 0)
    assert os.listdir(tmp_path) == [str(pid)]


def test_a_script_that_handles_sigterm_can_still_terminate_its_children():
    def job():
        signal.signal(signal.SIGTERM, lambda *_: None)
        batches = iter(forking())
        next(batches)
        children = multiprocessing.active_children()
        for child in children:
            child.terminate()
            child.join()
        return len(children)

    assert in_a_job(job) == 2


def test_a_dataset_keeps_the_handler_of_its_own_alarm():
    def alarmed(samples):
        signal.raise_signal(signal.SIGALRM)
        return len(alarms)

    def job():
        signal.signal(signal.SIGALRM, lambda *_: alarms.append(1))
        return list(forking(range(2), collate_fn=alarmed))

    alarms = []
    assert in_a_job(job) == [1, 1]


def reap(*_):
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        pass


@pytest.mark.parametrize("handler", [signal.SIG_IGN, reap], ids=["ignored", "reaped"])
def test_a_dead_worker_is_replaced_whatever_became_of_sigchld(handler, tmp_path):
    def die_once(samples):
        if samples == [5] and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return samples[0]

    def job():
        signal.signal(signal.SIGCHLD, handler)
        with pytest.warns(RuntimeWarning, match="replaced"):
            seen = list(forking(collate_fn=die_once))
        return seen, multiprocessing.active_children()

    assert in_a_job(job) == ([*range(8)], [])


def limit(name, value):
    import resource

    which = getattr(resource, name)
    resource.setrlimit(which, (value, resource.getrlimit(which)[1]))


def test_with_any_number_of_descriptors_workers_start_or_the_limit_is_named():
    def job():
        list(forking())  # Imports take descriptors too.
        for spare in range(2, 60):
            limit("RLIMIT_NOFILE", 4096)
            limit("RLIMIT_NOFILE", psutil.Process().num_fds() + spare)
            try:
                return spare, numbers(forking())
            except WorkerError as error:
                assert "ulimit -n" in str(error)

    spare, seen = in_a_job(job)
    assert spare > 2 and seen == [*range(8)]


def test_without_address_space_for_threads_the_limit_is_named():
    def job():
        loader = forking()
        threading.stack_size(256 << 20)
        limit("RLIMIT_AS", psutil.Process().memory_info().vms + (128 << 20))
        with pytest.raises(WorkerError, match=r"could not be started.*ulimit -v"):
            list(loader)

    in_a_job(job)


def test_when_a_fork_is_refused_the_workers_so_far_are_ended():
    def job():
        forks = iter([os.fork])

        def fork_once():
            for fork in forks:
                return fork()
            raise BlockingIOError(11, "Resource temporarily unavailable")

        os.fork = fork_once  # A real limit does not bind root, and counts the user's other jobs.
        limit("RLIMIT_NPROC", 4000)
        with pytest.raises(WorkerError, match=r"temporarily unavailable.*ulimit -u"):
            list(forking())
        return psutil.Process().children()

    assert in_a_job(job) == []


def test_a_worker_without_descriptors_still_dies_with_its_trainer():
    def trainer(report):
        def start():  # On a thread, so that the kernel does not watch too.
            batches.append(iter(forking(worker_init_fn=lambda _: limit("RLIMIT_NOFILE", 3))))
            next(batches[0])

        batches = []
        thread = threading.Thread(target=start)
        thread.start(), thread.join()
        time.sleep(1.2)  # The workers look for their trainer once a second.
        report.send([child.pid for child in psutil.Process().children()])
        time.sleep(120)

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=trainer, args=(theirs,))
    process.start()
    try:
        assert ours.poll(120)
        workers = [psutil.Process(pid) for pid in ours.recv()]
    finally:
        process.kill()
        process.join()
    assert len(workers) == 2
    assert_all_end(workers)


def test_workers_start_where_no_folder_can_hold_a_socket(tmp_path, monkeypatch):
    deep = tmp_path / ("x" * 110)
    deep.mkdir()
    make_folder = tempfile.mkdtemp

    def outside_tmp(prefix, dir):
        if dir == "/tmp":
            raise OSError(30, "Read-only file system")
        return make_folder(prefix=prefix, dir=deep)

    monkeypatch.setattr(tempfile, "mkdtemp", outside_tmp)
    assert numbers(forking()) == [*range(8)]
    assert not list(deep.iterdir())


def test_a_worker_that_cannot_connect_gives_up(tmp_path, monkeypatch):
    monkeypatch.setattr(channel, "CONNECT_SECONDS", 0.05)
    connect = channel.ChannelFactory.connect
    nowhere = channel.Address(f"ipc://{tmp_path}/none")
    monkeypatch.setattr(channel.ChannelFactory, "connect", lambda self, _: connect(self, nowhere))
    with pytest.raises(WorkerError, match="while starting, 3 times"):
        list(forking())


def test_a_silent_worker_is_reported_with_its_stack_and_waited_for(monkeypatch):
    context = multiprocessing.get_context("fork")
    reported = context.Event()
    messages = []

    def stuck_on_storage(samples):
        if samples == [3]:
            reported.wait(60)
        return samples[0]

    def show(message, *_):
        messages.append(str(message))
        if "stuck_on_storage" in messages[-1] and "sample 3" in messages[-1]:
            reported.set()

    monkeypatch.setattr(pool, "SILENCE_SECONDS", 0.2)
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show
        assert list(forking(collate_fn=stuck_on_storage)) == [*range(8)]
    assert reported.is_set() and any("has been silent" in message for message in messages)
