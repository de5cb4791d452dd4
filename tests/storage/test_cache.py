"""The node cache, in front of a plain folder."""

import errno
import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import stat
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardloader.errors import FormatError, StorageError
from shardloader.shards.folder import ShardFolder
from shardloader.storage.cache import files, mirror, take_fetched_bytes
from shardloader.storage.pages import PAGE_BYTES
from shardloader.storage.stores import CacheOptions, FolderStore
from tests.builders import write_shards
from tests.scenarios.running import linux_only, posix_only
from tests.storage.reading import (
    check,
    flip_byte,
    noise,
    noise_shards,
    open_reader,
    shard_bytes,
    without_page_checksums,
)

pytestmark = [posix_only, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]
FITS, TOO_SMALL = "3MB", "1MB"


@pytest.fixture
def folder(tmp_path):
    return noise_shards(tmp_path / "shards")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def fetched_by(call, *arguments, **keywords):
    take_fetched_bytes()
    call(*arguments, **keywords)
    return take_fetched_bytes()


def cache_bytes(cache):
    return sum(path.stat().st_size for path in cache.rglob("*"))


def in_forks(count, work):
    """The exit codes of `work(number)` in as many processes at once."""
    forks = [
        multiprocessing.get_context("fork").Process(target=work, args=(n,)) for n in range(count)
    ]
    for fork in forks:
        fork.start()
    for fork in forks:
        fork.join()
    return [fork.exitcode for fork in forks]


def test_one_sample_fetches_a_few_pages_and_nothing_is_fetched_twice(folder, cache):
    reader = open_reader(folder, cache=cache, cache_size=FITS)
    first = fetched_by(check, reader, [12])
    assert first <= 3 * PAGE_BYTES
    assert first + fetched_by(check, reader) == shard_bytes(folder)
    assert fetched_by(check, pickle.loads(pickle.dumps(reader))) == 0


@pytest.mark.parametrize("codec", [None, "zstd"])
def test_a_box_fetches_only_pages_near_it(tmp_path, cache, codec):
    volume = np.random.default_rng(0).integers(0, 4000, (1, 160, 128, 128), np.int16)
    folder = write_shards(tmp_path / "s", [{"image": volume}], codec=codec)
    samples, box = (
        open_reader(folder, cache=cache).select(np.array([0])),
        np.s_[0:1, 70:90, 5:25, 9:29],
    )
    assert fetched_by(samples.read_box, "image", 0, box) < shard_bytes(folder) / 4
    assert_array_equal(samples.read_box("image", 0, box), volume[box])


def test_processes_that_read_at_once_fetch_each_byte_once_between_them(folder, cache, tmp_path):
    reader = open_reader(folder, cache=cache)

    def work(number):
        order = np.random.default_rng(number).permutation(len(reader))
        (tmp_path / f"{number}.count").write_text(str(fetched_by(check, reader, order)))

    assert in_forks(3, work) == [0, 0, 0]
    assert sum(int(path.read_text()) for path in tmp_path.glob("*.count")) == shard_bytes(folder)


def test_readers_that_keep_evicting_each_others_pages_all_read_rightly(folder, cache):
    reader = open_reader(folder, cache=cache, cache_size=TOO_SMALL)

    def work(number):
        orders = [np.random.default_rng([number, n]).permutation(len(reader)) for n in range(3)]
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(lambda order: check(reader, order), orders))

    assert in_forks(2, work) == [0, 0]
    assert 500_000 < cache_bytes(cache) <= 1_000_000


def test_a_view_keeps_its_bytes_after_its_pages_have_left_the_cache(folder, cache):
    reader = open_reader(folder, cache=cache, cache_size=TOO_SMALL)
    view = reader.value("image", 0)
    check(reader)
    assert fetched_by(check, reader, [0]) > 0
    assert_array_equal(view, noise(0))


def test_the_part_of_a_dataset_that_fits_stays_while_the_rest_streams(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(files, "SPOOL_BYTES", 400_000)
    folder = noise_shards(tmp_path / "s", 48)
    check(open_reader(folder, cache=cache, cache_size=FITS))
    gc.collect()
    again = fetched_by(check, open_reader(folder, cache=cache, cache_size=FITS), range(47, -1, -1))
    assert 0.4 < again / shard_bytes(folder) < 0.7
    assert cache_bytes(cache) <= 3_000_000


def test_only_a_dataset_that_nobody_has_open_is_evicted(folder, cache, tmp_path):
    other = noise_shards(tmp_path / "other", seed=1)
    first = open_reader(folder, cache=cache, cache_size=FITS)
    check(first)
    check(open_reader(other, cache=cache, cache_size=FITS), seed=1)
    assert fetched_by(check, open_reader(folder, cache=cache, cache_size=FITS)) == 0
    assert cache_bytes(cache) <= 3_000_000
    del first
    gc.collect()
    check(open_reader(other, cache=cache, cache_size=FITS), seed=1)
    assert fetched_by(check, open_reader(other, cache=cache, cache_size=FITS), seed=1) == 0
    assert cache_bytes(cache) <= 3_000_000


def test_a_cache_that_is_full_of_open_datasets_says_so_and_still_reads(
    folder, cache, tmp_path, caplog
):
    first = open_reader(folder, cache=cache, cache_size="2.6MB")
    check(first)
    check(
        open_reader(noise_shards(tmp_path / "o", seed=1), cache=cache, cache_size="2.6MB"), seed=1
    )
    assert caplog.text.count("Raise cache_size") == 1


@pytest.mark.parametrize("size", [FITS, TOO_SMALL])
def test_a_kill_halfway_through_any_write_needs_no_clean_up(folder, cache, size):
    def work(last_write):
        real, writes = os.pwrite, iter(range(10_000))

        def pwrite(descriptor, data, offset):
            if next(writes) == last_write:
                real(descriptor, data[: len(data) // 2], offset)
                os.kill(os.getpid(), signal.SIGKILL)
            return real(descriptor, data, offset)

        os.pwrite = pwrite
        check(open_reader(folder, cache=cache / str(last_write), cache_size=size), [0, 1, 2, 9])

    assert set(in_forks(6, work)) == {-signal.SIGKILL}
    for last_write in range(6):
        check(open_reader(folder, cache=cache / str(last_write), cache_size=size), range(10))


@pytest.mark.parametrize("size", [FITS, TOO_SMALL])
@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_a_harmed_cache_is_fetched_again(folder, cache, size, harm):
    check(open_reader(folder, cache=cache, cache_size=size), range(4))
    gc.collect()
    for path in cache.glob("*/*-*"):
        if harm == "flip":
            for offset in range(50_000, path.stat().st_size, PAGE_BYTES):
                flip_byte(path, offset)
        else:
            os.truncate(path, 1000) if harm == "cut" else path.unlink()
    assert fetched_by(check, open_reader(folder, cache=cache, cache_size=size), range(4)) > 0


@pytest.mark.parametrize("size", [FITS, TOO_SMALL])
def test_a_purge_of_the_cache_does_not_disturb_a_running_job(folder, cache, size):
    reader = open_reader(folder, cache=cache, cache_size=size)
    check(reader, [0, 9])
    shutil.rmtree(cache)
    check(reader)


@pytest.mark.parametrize("size", [FITS, TOO_SMALL])
def test_a_full_disk_is_one_clear_error_and_spoils_nothing(folder, cache, size, monkeypatch):
    reader, real = open_reader(folder, cache=cache, cache_size=size), os.pwrite

    def pwrite(descriptor, data, offset):
        if len(data) > 10_000:
            real(descriptor, data[:10_000], offset)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, data, offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", pwrite)
        with pytest.raises(StorageError, match=r"disk of the cache .* is full.*Lower cache_size"):
            check(reader)
    check(reader)


@pytest.mark.parametrize("size", [FITS, TOO_SMALL])
def test_a_read_after_a_failed_fetch_fetches_again(folder, cache, size):
    """Small batches are located together, so they go on with one selection after an error."""
    samples = open_reader(folder, cache=cache, cache_size=size).select(np.array([2, 5]))
    folder.rename(away := folder.with_name("away"))
    with pytest.raises(FormatError, match="is missing"):
        samples.gather("image", slice(0, 1))
    away.rename(folder)
    assert_array_equal(samples.gather("image", slice(1, 2)), [noise(5)])


def test_a_changed_local_shard_is_refused_each_time_it_is_read(folder):
    reader, changed = open_reader(folder), min(folder.glob("*.arrow"))
    flip_byte(changed, 750_000)
    os.utime(changed, (1e9, 1e9))
    samples = reader.select(np.array([7]))
    for _ in range(2):
        with pytest.raises(FormatError, match="was changed"):
            samples.gather("image")


def test_a_replaced_file_is_noticed_in_a_store_that_tells_no_versions(folder, cache, monkeypatch):
    real = FolderStore.status
    monkeypatch.setattr(FolderStore, "status", lambda *given: real(*given)._replace(version=""))
    reader = open_reader(without_page_checksums(folder), cache=cache)
    check(reader, [0])
    flip_byte(min(folder.glob("*.arrow")), 750_000)
    with pytest.raises(FormatError, match="is not the file that the manifest describes"):
        reader.value("image", 7)


def test_mirrors_are_unmapped_when_the_address_space_runs_out(folder, cache, monkeypatch):
    real, maps = mirror.map_descriptor, []

    def map_only_one(*arguments, **keywords):
        if any(memory() is not None for memory in maps):
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        memory = real(*arguments, **keywords)
        maps.append(weakref.ref(memory))
        return memory

    reader = open_reader(folder, cache=cache, cache_size=FITS)
    monkeypatch.setattr(mirror, "map_descriptor", map_only_one)
    for index in (0, 8, 16, 1):
        check(reader, [index])
    assert len(maps) == 4


def test_the_cache_is_private(folder, cache, tmp_path):
    check(open_reader(folder, cache=cache))
    (own,) = cache.iterdir()
    assert {stat.S_IMODE(path.stat().st_mode) for path in own.iterdir()} == {0o600}
    assert stat.S_IMODE(own.stat().st_mode) == 0o700
    own.rename(tmp_path / "elsewhere")
    own.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(StorageError, match="cannot be kept private"):
        open_reader(folder, cache=cache)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("has_page_checksums", [False, True])
def test_touched_shards_go_on_and_changed_ones_never_do(folder, cache, cached, has_page_checksums):
    if not has_page_checksums:
        without_page_checksums(folder)
    reader = open_reader(folder, cache=cache if cached else None)
    touched, copied, changed = sorted(folder.glob("*.arrow"))
    shutil.copyfile(copied, folder / "copy")
    (folder / "copy").replace(copied)
    flip_byte(changed, 750_000)
    for path in (touched, copied, changed):
        os.utime(path, (1e9, 1e9))
    check(reader, range(16))
    with pytest.raises(FormatError, match=f"{changed.name} (was changed|is not the file)"):
        check(reader, [23])


@pytest.mark.parametrize("has_page_checksums", [False, True])
def test_a_folder_converted_again_is_not_served_from_its_old_pages(
    folder, cache, has_page_checksums
):
    for seed in (0, 1):
        shutil.rmtree(folder)
        noise_shards(folder, seed=seed)
        if not has_page_checksums:
            without_page_checksums(folder)
        check(open_reader(folder, cache=cache), seed=seed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_size": "1GB"}, "there is no cache"),
        ({"cache": "c", "cache_size": 200}, "at least 1.0 MB"),
        ({"cache": "c", "cache_size": "lots"}, "not a positive size"),
        ({"cache": "s3://bucket/cache"}, "local disk"),
        ({"cache": True}, "Give a folder"),
        ({"storage_options": {"anon": True}}, "is for a URL"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        open_reader("shards", **options)


def in_mount(mount, program, folder):
    """Run a program with a file system of its own at `disk`. Returns what it prints."""
    for name in ("disk", "lower", "upper", "work"):
        (folder / name).mkdir()
    prefix = ["unshare", "-m", "sh", "-c", f'mount {mount} disk && exec "$@"', "-"]
    if subprocess.run([*prefix, "true"], cwd=folder, capture_output=True).returncode:
        pytest.skip("mounting is not permitted")
    command = [*prefix, sys.executable, "-c", textwrap.dedent(program)]
    path = os.pathsep.join([os.getcwd(), *sys.path])
    environment = {**os.environ, "PYTHONPATH": path}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


@linux_only
def test_in_a_container_no_mirror_is_deleted_while_in_use(folder, tmp_path):
    noise_shards(tmp_path / "other", seed=1)
    program = """
        from tests.storage.reading import check, open_reader
        readers = [open_reader(n, cache="disk", cache_size="3MB") for n in ("shards", "other")]
        for seed, reader in enumerate(readers):
            check(reader, seed=seed)
        maps = open("/proc/self/maps").read()
        print(maps.count(".mirror") >= 3, maps.count(".mirror (deleted)"))
    """
    overlay = "-t overlay -o lowerdir=lower,upperdir=upper,workdir=work none"
    assert in_mount(overlay, program, tmp_path) == "True 0\n"


@linux_only
def test_a_cache_that_is_purged_on_a_full_disk_is_an_error_and_no_crash(folder, tmp_path):
    program = """
        import contextlib, shutil, numpy, shardloader
        from tests.storage.reading import open_reader
        samples = open_reader("shards", cache="disk/c", cache_size="1GB").select(numpy.arange(8))
        shutil.rmtree("disk/c")
        with contextlib.suppress(OSError), open("disk/other", "wb") as file:
            file.write(bytes(4 << 20))
        try:
            samples.gather("image")
        except shardloader.StorageError as error:
            print(error)
    """
    assert "is full" in in_mount("-t tmpfs -o size=3m none", program, tmp_path)


@pytest.mark.parametrize("size", [FITS, TOO_SMALL])
def test_a_purge_between_any_two_steps_disturbs_no_job(folder, cache, size, monkeypatch):
    real, countdown = os.open, []

    def open_after_a_purge(path, *arguments, **keywords):
        if str(path).startswith(f"{cache}/") and countdown and countdown.pop() == 0:
            subprocess.run(["rm", "-rf", cache])
        return real(path, *arguments, **keywords)

    monkeypatch.setattr(os, "open", open_after_a_purge)
    for steps in range(1, 14):
        subprocess.run(["rm", "-rf", cache])
        countdown[:] = range(steps)
        check(open_reader(folder, cache=cache, cache_size=size), [0, 9, 17])


def test_what_was_prefetched_is_read_without_a_fetch(tmp_path, cache):
    volumes = np.random.default_rng(0).integers(0, 4000, (4, 1, 64, 64, 64), np.int16)
    samples = [{"affine": np.eye(4), "image": volume} for volume in volumes]
    reader = open_reader(write_shards(tmp_path / "s", samples, codec="zstd"), cache=cache)
    reader.select(np.array([0])).prefetch("affine", {0: ()})
    assert fetched_by(reader.value, "affine", 0) == 0


def test_a_mirror_that_is_purged_under_a_batch_still_gives_that_batch(folder, cache):
    samples = open_reader(folder, cache=cache).select(np.arange(8))
    shutil.rmtree(cache)
    assert_array_equal(samples.gather("image"), [noise(index) for index in range(8)])


@pytest.mark.parametrize(
    ("is_given", "file_system", "caches"),
    [(False, "ext4", 2), (True, "nfs4", 2), (True, "lustre", 2), (True, "xfs", 1)],
)
def test_hosts_share_a_cache_only_on_a_local_disk_that_they_were_given(
    folder, cache, monkeypatch, is_given, file_system, caches
):
    mounts = [SimpleNamespace(mountpoint=str(cache.parent), fstype=file_system)]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    monkeypatch.setattr("tempfile.tempdir", str(cache))
    store = FolderStore(folder, CacheOptions(cache if is_given else None))
    reader = pickle.dumps(ShardFolder(store).reader())
    shutil.rmtree(cache)
    for host in ("node1", "node2"):
        monkeypatch.setattr("socket.gethostname", lambda host=host: host)
        check(pickle.loads(reader))
    assert len(list(cache.iterdir())) == caches


def test_the_files_of_a_dataset_in_another_process_stay_until_that_is_killed(
    folder, cache, tmp_path
):
    other, context = noise_shards(tmp_path / "other", seed=1), multiprocessing.get_context("fork")
    has_read = context.Event()

    def hold():
        check(reader := open_reader(folder, cache=cache, cache_size=FITS))
        has_read.set()
        signal.pause()
        return reader

    (job := context.Process(target=hold, daemon=True)).start()
    has_read.wait()
    mirrors = set(cache.glob("*/*.mirror"))
    check(open_reader(other, cache=cache, cache_size=FITS), seed=1)
    assert mirrors <= set(cache.glob("*/*.mirror"))
    job.kill()
    job.join()
    check(open_reader(other, cache=cache, cache_size=FITS), seed=1)
    assert len(mirrors - set(cache.glob("*/*.mirror"))) >= 2


def test_a_smaller_limit_shrinks_the_cache(folder, cache):
    check(open_reader(folder, cache=cache, cache_size=FITS))
    gc.collect()
    check(open_reader(folder, cache=cache, cache_size=TOO_SMALL))
    assert cache_bytes(cache) <= 1_000_000


def test_the_cache_is_not_listed_for_each_shard(tmp_path, cache, monkeypatch):
    """Whether it is cold, warm, full of a closed dataset, or full of an open one."""
    listings, real = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listings.append(path) or real(path))
    folders = [noise_shards(tmp_path / str(seed), 120, seed, per_shard=1) for seed in range(2)]
    for seed, closes_the_last in ((0, True), (0, True), (1, True), (0, False)):
        if closes_the_last:
            readers = []
        gc.collect()
        listings.clear()
        readers.append(open_reader(folders[seed], cache=cache, cache_size="13MB"))
        check(readers[-1], seed=seed)
        assert len(listings) < 60
        assert cache_bytes(cache) <= 13_000_000
