import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import get_context

import psutil
import pytest

from shardloader import ShardLoaderError, SourceError, convert
from shardloader.conversion.plan import headers
from tests.conversion.faults import Crash, Stall, convert_stalling, stalled_process, wait_until
from tests.conversion.trees import (
    by_key,
    contents,
    corrupt,
    environment,
    identities,
    python,
    save,
    tree,
    voxels,
)

posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals or limits")


@pytest.fixture
def root(tmp_path):
    return tree(tmp_path / "source", "a b c d e", (30, 30, 30))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def converter(root, out, tmp_path):
    """A real conversion that has finished four shards and is stuck on the fifth."""
    code = "from tests.conversion.faults import main; main()"
    command = [sys.executable, "-c", code, root, out, tmp_path / "gate"]
    process = subprocess.Popen(command, env=environment(), stderr=subprocess.DEVNULL)
    try:
        stalled_process(tmp_path)
        wait_until(lambda: len(identities(out)) == 4)
        yield process
    finally:
        process.kill()
        process.wait()


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("how", ["kill", pytest.param("interrupt", marks=posix_only)])
def test_a_killed_conversion_leaves_no_worker_and_resumes(root, out, tmp_path, converter, how):
    worker, finished = psutil.Process(stalled_process(tmp_path)), identities(out)
    family = [worker, *psutil.Process(converter.pid).children()]
    converter.kill() if how == "kill" else converter.send_signal(signal.SIGINT)
    converter.wait()
    wait_until(lambda: all(map(is_gone, family)))
    (tmp_path / "gate").touch()
    convert_stalling(root, out, tmp_path / "gate")
    assert identities(out).items() > finished.items()
    assert contents(out) == contents(
        convert_stalling(root, tmp_path / "fresh", tmp_path / "gate").path
    )


def test_a_second_conversion_into_the_same_folder_is_refused(root, out, tmp_path, converter):
    with pytest.raises(ShardLoaderError, match="Another conversion"):
        convert(root, out, "hdf5", overwrite=True)
    (tmp_path / "gate").touch()
    assert converter.wait() == 0
    assert list(by_key(out)) == list("abcde")


@posix_only
@pytest.mark.parametrize("to", ["arrow", "hdf5"])
def test_a_full_disk_is_reported_and_resumed_from(root, out, tmp_path, to):
    save(root / "e.nii.gz", voxels("e", (60, 60, 60)))
    code = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))\n"
        "from shardloader.cli.convert import main; main()"
    )
    flags = ["--to", to, "-o", out, "--shard-size", "1", "-j", "1", "--on-error", "skip"]
    result = python("-c", code, root, *flags)
    assert result.returncode == 1
    assert "Cannot write to" in result.stderr
    assert "Traceback" not in result.stderr
    finished = identities(out)
    assert len(finished) == 4
    convert(root, out, to, shard_size=1)
    assert identities(out).items() > finished.items()
    assert contents(out) == contents(convert(root, tmp_path / "fresh", to, shard_size=1).path)


def test_a_crash_is_reported_by_file_and_can_be_skipped(root, out):
    with pytest.raises(
        SourceError, match=r"1 problem.*\n.*c\.nii\.gz crashed .*exited with code 77"
    ):
        convert(root, out, transform=Crash("c"))
    assert list(by_key(convert(root, out, transform=Crash("c"), on_error="skip"))) == list("abde")


def test_a_worker_that_dies_once_costs_nothing(root, out, tmp_path):
    assert convert(root, out, transform=Crash("c", once=tmp_path / "died")).samples == 5
    assert (tmp_path / "died").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers inherit the patch")
def test_a_crash_while_reading_a_header_is_reported_by_file(root, out, monkeypatch):
    read_header = headers.read_header

    def fatal(item, max_bytes):
        if item.name == "d":
            os.kill(os.getpid(), signal.SIGKILL)
        return read_header(item, max_bytes)

    monkeypatch.setattr(headers, "read_header", fatal)
    with pytest.raises(SourceError, match=r"d\.nii\.gz crashed .*SIGKILL"):
        convert(root, out)


@pytest.mark.skipif(sys.platform == "linux", reason="forked workers need no guard")
def test_a_script_without_the_guard_is_told_so_although_its_dataset_is_large(out, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, numpy, shardloader\n"
        "shardloader.convert([{'image': numpy.ones(100_000)}], sys.argv[1], jobs=2)"
    )
    last_line = python(tmp_path / "script.py", out, timeout=200).stderr.splitlines()[-1]
    assert "must call convert() under `if __name__" in last_line


def spawning_executor(workers):
    return ProcessPoolExecutor(workers, get_context("spawn"))


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, spawning_executor])
def test_any_executor_gives_the_same_bytes_as_a_local_run(root, out, tmp_path, kind):
    corrupt(root / "b.nii.gz")
    options = {"shard_size": 1, "on_error": "skip"}
    with kind(2) as executor:
        convert(root, out, executor=executor, **options)
        assert executor.submit(abs, -1).result() == 1
    assert contents(out) == contents(convert(root, tmp_path / "local", **options).path)


def test_a_file_that_breaks_an_executor_is_still_named(root, out):
    with spawning_executor(1) as executor, pytest.raises(SourceError, match=r"c\.nii\.gz crashed"):
        convert(root, out, executor=executor, transform=Crash("c"), shard_size=1)
    assert len(identities(out)) == 4


def test_dask_gives_the_same_bytes_although_a_worker_is_killed(root, out, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"shard_size": 1, "transform": Stall("c", tmp_path / "gate")}
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",  # Its health routes listen even without a dashboard.
        scheduler_kwargs={"dashboard": False},
        local_directory=str(tmp_path / "dask"),
    )
    with cluster, ThreadPoolExecutor(1) as thread:
        running = thread.submit(convert, root, out, scheduler=cluster.scheduler_address, **options)
        try:
            victim = psutil.Process(stalled_process(tmp_path))
            victim.kill()
            wait_until(lambda: is_gone(victim))
        finally:
            (tmp_path / "gate").touch()
        running.result()
    assert contents(out) == contents(convert(root, tmp_path / "local", **options).path)
