"""However a job ends, no process, file or socket is left, and nothing hangs."""

import os
import signal
import stat
import sys
import threading

import psutil
import pytest

from shardloader import ShardLoader
from shardloader.workers import channel
from tests.builders import checked_labels
from tests.scenarios.running import assert_all_end, linux_only, posix_only, run, start, workers_of

METHODS = ["spawn"] if sys.platform == "win32" else ["fork", "spawn", "forkserver"]


def end_by(how, body, source, tmp_path):
    with start(body, source, tmp_path, start_new_session=True) as process:
        try:
            assert process.stdout.readline() == "running\n", process.stderr.read()
            family = psutil.Process(process.pid).children(recursive=True)
            assert family
            how(process)
            process.wait(60)
        finally:
            process.kill()
        assert_all_end(family)
        errors = process.stderr.read()
    assert not [path for path in (tmp_path / "t").iterdir() if not path.name.startswith("pymp")]
    return errors


def endless(method):
    return f"""
        loader = ShardLoader(
            source, 2, num_workers=2, persistent_workers=True, multiprocessing_context={method!r}
        )
        next(iter(loader))
        say("running")
        while True:
            checked_labels(loader)
    """


@pytest.mark.parametrize("method", METHODS)
def test_sigkill_of_the_training_process_leaves_nothing(shards, tmp_path, method):
    end_by(lambda process: process.kill(), endless(method), shards, tmp_path)


@linux_only
def test_sigkill_also_ends_a_worker_that_hangs_holding_the_gil(tmp_path):
    body = """
        import ctypes
        torch.multiprocessing.set_start_method("fork")
        def hang(samples):
            say("running")
            ctypes.PyDLL(None).sleep(600)
        next(iter(ShardLoader(source, num_workers=1, collate_fn=hang)))
    """
    end_by(lambda process: process.kill(), body, None, tmp_path)


@posix_only
def test_ctrl_c_gives_one_traceback_and_leaves_nothing(source, tmp_path):
    errors = end_by(lambda p: os.killpg(p.pid, signal.SIGINT), endless("fork"), source, tmp_path)
    assert errors.count("KeyboardInterrupt") == 1


@posix_only
def test_batches_stay_right_after_interrupts_at_random_moments(source, tmp_path):
    body = """
        import random
        def interrupt(*_):
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        loader = ShardLoader(source, 1, True, num_workers=2, persistent_workers=True)
        kept = []
        for _ in range(40):
            batches = iter(loader)
            kept[:-1] = [next(batches)]
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3))
                kept += batches
                time.sleep(0.01)
            except KeyboardInterrupt:
                pass
            checked_labels(kept)
        say(sorted(checked_labels(loader)) == [*range(40)], len(psutil.Process().children()))
    """
    with start(body, source, tmp_path) as process:
        output, errors = process.communicate(timeout=200)
    assert output.split() == ["True", "2"], errors


def test_exiting_in_mid_pass_does_not_hang(source, tmp_path):
    body = """
        batches = iter(ShardLoader(source, 2, num_workers=2))
        kept = next(batches)
        say(*[child.pid for child in psutil.Process().children()])
    """
    pids = [int(pid) for pid in run(body, source, tmp_path).split()]
    assert pids
    assert_all_end([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)])
    assert not list((tmp_path / "t").iterdir())


def open_handles():
    process = psutil.Process()
    return process.num_handles() if sys.platform == "win32" else process.num_fds()


def test_a_thousand_abandoned_passes_leak_nothing(source):
    loader = ShardLoader(source, 2, True, num_workers=2, persistent_workers=True)
    checked_labels(loader)
    before, workers = open_handles(), workers_of(loader)
    for _ in range(1000):
        assert len(checked_labels([next(iter(loader))])) == 2
    assert sorted(checked_labels(loader)) == [*range(40)]
    assert open_handles() <= before
    assert workers_of(loader) == workers
    assert loader.stats().copied <= 1


@linux_only
def test_a_dropped_loader_cleans_up_without_the_garbage_collector(source, tmp_path):
    body = """
        gc.disable()
        torch.multiprocessing.set_start_method("fork")  # The others leave helper processes.
        me = psutil.Process()
        def holdings():
            arenas = [m for m in me.memory_maps() if "memfd:shardloader" in m.path]
            return me.num_fds(), len(me.children()), len(arenas)
        before = holdings()
        for _ in range(3):
            for batch in ShardLoader(source, 2, num_workers=2):
                break
            del batch
            say(holdings() == before)
    """
    assert run(body, source, tmp_path).split() == ["True"] * 3


def test_breaking_out_stops_workers_that_do_not_persist(source):
    loader = ShardLoader(source, 2, num_workers=1, persistent_workers=False)
    for _ in loader:
        workers = workers_of(loader)
        break
    assert not any(worker.is_running() for worker in workers)


def test_several_loaders_run_at_once_and_end_in_any_order(source):
    loaders = [ShardLoader(source, 4, True, num_workers=1, seed=seed) for seed in range(3)]
    for batches in zip(*zip(*loaders, strict=True), strict=True):
        assert sorted(checked_labels(batches)) == [*range(40)]
    while loaders:
        assert len(checked_labels(loaders[-1])) == 40
        loaders.pop(0).close()


def test_workers_outlive_the_thread_that_started_them(shards):
    loader = ShardLoader(shards, 4, num_workers=1)
    thread = threading.Thread(target=checked_labels, args=(loader,))
    thread.start(), thread.join()
    assert checked_labels(loader) == [*range(40)]
    assert loader.stats().restarts == 0


@posix_only
def test_a_forked_child_leaves_the_parents_loader_alone(source, tmp_path):
    body = """
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        loader = ShardLoader(source, 2, num_workers=2, multiprocessing_context="fork")
        batches = iter(loader)
        kept = [next(batches), next(batches)]
        for action in (lambda: None, loader.close, lambda: checked_labels(loader)):
            if not (child := os.fork()):
                action()
                del kept, batches, loader
                gc.collect()
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        say(checked_labels([*kept, *batches]) == [*range(40)], loader.stats().restarts)
    """
    assert run(body, source, tmp_path).split() == ["True", "0"]


@linux_only
def test_sockets_and_arena_are_closed_to_other_users(shards, shared_memory):
    with channel.socket_folder() as folder:
        assert stat.S_IMODE(os.stat(folder).st_mode) == 0o700
    # A fork would inherit the sockets of the servers that other tests have started.
    loader = ShardLoader(shards, 4, num_workers=2, multiprocessing_context="spawn")
    checked_labels(loader)
    assert {stat.S_IMODE(path.stat().st_mode) for path in shared_memory()} == {0o600}
    # psutil 6 renamed it.
    connections = getattr(psutil.Process, "net_connections", None) or psutil.Process.connections
    ours = [c for c in connections(psutil.Process(), "unix") if "shardloader-" in c.laddr]
    assert ours and not any(os.path.exists(connection.laddr) for connection in ours)
    assert not any(connections(worker, "inet") for worker in workers_of(loader))


def test_over_tcp_only_a_peer_with_the_key_is_heard():
    channels = channel.ChannelFactory()
    listener, address = channels.listen(None, "0")
    assert address.endpoint.startswith("tcp://127.0.0.1:")
    stranger = channels.connect(address._replace(server_key=None))
    stranger.send("stranger")
    worker = channels.connect(address)
    worker.greet("worker")
    assert listener.socket.poll(30_000)
    assert listener.receive() == "worker"
    with pytest.raises(TimeoutError):
        listener.receive()
    channels.close()


@linux_only
def test_a_forked_child_is_told_that_it_cannot_use_its_parents_fork_server(tmp_path):
    body = """
        loader = ShardLoader(source, 2, num_workers=1, multiprocessing_context="forkserver")
        next(iter(loader))
        if not (child := os.fork()):
            try:
                say(len(list(loader)), "batches")
            except RuntimeError as error:
                say(error)
            os._exit(0)
        os.waitpid(child, 0)
    """
    output = run(body, None, tmp_path)
    assert "parent's fork server" in output and "ulimit" not in output
