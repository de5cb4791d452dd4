"""Kills and full disks at every step, folders of format 1, and copies in another container."""

import errno
import itertools
import os
import shutil
import signal
import sys
import traceback

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardloader import FormatError, ShardLoaderError, convert, remove
from shardloader.schema import SOURCE_AFFINE, SOURCE_SHAPE
from shardloader.shards.folder import ShardFolder
from shardloader.shards.manifest import FORMAT_VERSION
from tests.conversion.cohorts import Study, in_one_process, state  # noqa: F401
from tests.conversion.trees import (
    AFFINE,
    REPOSITORY,
    by_key,
    column,
    contents,
    save,
    stored,
    tree,
    voxels,
)

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks, and limits file sizes")
FIXTURES = REPOSITORY / "tests/fixtures"


def in_a_child(prepare, action):
    """The exit code: 0 if `action` returned, 1 if it said that it cannot write."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    code = 2
    try:
        prepare()
        action()
        code = 0
    except BaseException as error:
        if isinstance(error, ShardLoaderError) and "Cannot write to" in str(error):
            code = 1
        else:
            traceback.print_exc()
    finally:
        os._exit(code)


def kill_before(step, folder):
    """Steps are the calls that rename or delete something in `folder`."""
    steps = itertools.count()

    def hook(event, arguments):
        changes = event in ("os.rename", "os.remove", "os.rmdir")
        ours = changes and str(folder) in str(arguments[0]) and os.path.exists(arguments[0])
        if ours and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    return lambda: sys.addaudithook(hook)


def limit_files_to(nbytes):
    import resource

    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, nbytes))


def fail_to_sync(step):
    """A network file system reports a full disk as late as this."""
    steps, fsync = itertools.count(), os.fsync

    def failing(descriptor):
        if next(steps) >= step:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    return lambda: setattr(os, "fsync", failing)


@pytest.fixture
def change(request, tmp_path):
    """A folder, and something that changes it."""
    if request.param == "migrate":
        folder = shutil.copytree(FIXTURES / "shards-v1/arrow", tmp_path / "old.shards")
        key = stored(folder)[0]["key"]
        return folder, lambda: remove(folder, keys=key)
    study = Study(tmp_path).add(range(3))
    study.convert()
    if request.param == "remove":
        return study.out, lambda: remove(study.out, subjects="sub-001")
    save(study.path("sub-001_v1"), voxels("rescanned"))
    study.rows["sub-002"]["dx"] = "AD"
    table = study.convert(update=True, dry_run=True).settings["labels"]
    options = {"labels": tmp_path / table, "label_column": "dx", "update": True}
    return study.out, lambda: convert(study.root, study.out, **options)


@needs_fork
@pytest.mark.parametrize(
    ("change", "fault"),
    [
        *((change, "kill") for change in ("update", "remove", "migrate")),
        ("update", "no room"),
        ("remove", "no room at sync"),
    ],
    indirect=["change"],
)
def test_the_folder_is_the_old_version_or_the_new_and_a_rerun_finishes(change, tmp_path, fault):
    folder, action = change
    original, old = shutil.copytree(folder, tmp_path / "original"), state(folder)
    action()
    finished, new, seen = contents(folder), state(folder), []
    for step in itertools.count():
        shutil.rmtree(folder)
        shutil.copytree(original, folder)
        prepare = {
            "kill": kill_before(step, folder),
            "no room": limit_files_to(1500 * step),
            "no room at sync": fail_to_sync(2 * step + 1),
        }[fault]
        if (code := in_a_child(prepare, action)) == 0:
            break
        assert code == (-signal.SIGKILL if fault == "kill" else 1)
        seen.append([old, new].index(state(folder)))
        action()
        assert contents(folder) == finished, f"after step {step}"
        assert not (folder / ".conversion").exists()
    assert set(seen) == ({0} if fault == "no room" else {0, 1})


@pytest.fixture
def format_1(tmp_path):
    """Made by release 0.1.0 from this very tree, with these options."""
    study = Study(tmp_path, {"split": "train=0.5,test=0.5", "columns": "age"}).add(range(4))
    for path in study.root.iterdir():
        os.utime(path, (1_700_000_000,) * 2)
    shutil.copytree(FIXTURES / "study-v1", study.out)
    return study


def test_a_folder_of_format_1_is_still_up_to_date(format_1):
    before = contents(format_1.out)
    assert format_1.convert().status == "unchanged"
    format_1.rows["sub-000"]["age"] = 99
    with pytest.raises(ShardLoaderError, match=r"source has changed.*--update"):
        format_1.convert()
    assert contents(format_1.out) == before


def test_an_update_migrates_format_1_with_its_splits_and_loader_states(format_1):
    def identities():
        return [ShardFolder(format_1.out).reader([name]).dataset_id for name in ("train", "test")]

    before = repr(stored(format_1.out)), identities()
    assert format_1.convert(update=True).changes.migrated
    assert ShardFolder(format_1.out).manifest.version == FORMAT_VERSION
    assert (repr(stored(format_1.out)), identities()) == before
    assert not list(format_1.out.glob("train-*"))


def test_migration_keeps_splits_class_numbers_and_cases_that_are_gone(format_1):
    splits, samples = column(format_1.out, "split"), by_key(format_1.out)
    format_1.add(range(4, 9)).path("sub-001_v1").unlink()
    format_1.rows["sub-008"]["dx"] = "AD"
    made = format_1.convert(update=True)
    assert (made.changes.gone, made.classes) == (["sub-001_v1"], ["CN", "MCI", "AD"])
    assert splits.items() < column(made, "split").items()
    assert all(repr(by_key(made)[key]) == repr(sample) for key, sample in samples.items())
    assert not any("label" in shard.extents for shard in ShardFolder(made.path).manifest.shards)


def test_a_subject_can_be_removed_from_format_1(format_1):
    remove(format_1.out, subjects="sub-002")
    assert not any(b"sub-002" in data for data in contents(format_1.out).values())
    assert (
        "sub-002" not in column(format_1.add([2], visit=2).convert(update=True), "subject").values()
    )


@pytest.fixture
def scans(tmp_path):
    root = tree(tmp_path / "scans", "ad/sub-01_mask cn/sub-02_mask", (16, 16, 12))
    for name in ("ad/sub-01", "cn/sub-02"):
        save(root / f"{name}_image.nii", voxels(name, (16, 16, 12)).astype(np.uint16) * 300)
    return convert(root, tmp_path / "scans.shards", orient="LPS", folds=2).path


def test_another_container_and_compression_change_nothing_else(scans, tmp_path):
    packed = convert(scans, tmp_path / "packed", "hdf5", compress=True)
    assert packed.fields["image"].encoding.codec == "deflate"
    assert (packed.fields["image"].role, packed.fields["mask"].role) == ("image", "mask")
    assert state(packed) == state(scans)
    assert convert(scans, packed, "hdf5", compress=True).status == "unchanged"
    options = {"orient": "LPS", "folds": 2, "compress": True, "update": True}
    assert convert(tmp_path / "scans", packed, "hdf5", **options).status == "unchanged"
    with pytest.raises(ShardLoaderError, match="--overwrite"):
        convert(scans, packed)
    assert not convert(packed, packed, overwrite=True).fields["image"].is_encoded
    assert state(packed) == state(scans)
    with pytest.raises(ValueError, match="normalize cannot be used"):
        convert(scans, tmp_path / "other", normalize="zscore")


@pytest.mark.parametrize("container", ["arrow", "hdf5"])
def test_a_folder_of_format_1_can_be_copied_into_format_2(tmp_path, container):
    old = FIXTURES / "shards-v1" / container
    copy = convert(old, tmp_path / "copy", "hdf5", compress=True)
    assert repr(stored(copy)) == repr(stored(old))
    assert copy.splits == ShardFolder(old).manifest.splits


def test_a_shard_dataset_keeps_its_types_classes_subjects_and_source_grid(scans, tmp_path):
    from torch.utils.data import Subset

    from shardloader.datasets.shard_dataset import ShardDataset

    assert state(convert(ShardDataset(scans), tmp_path / "copy", "hdf5")) == state(scans)
    (sample,) = stored(convert(Subset(ShardDataset(scans), [1]), tmp_path / "small", size=4))
    assert (sample["key"], sample["image"].dtype) == (stored(scans)[1]["key"], np.uint16)
    assert_array_equal(sample[SOURCE_AFFINE], AFFINE)
    assert_array_equal(sample[SOURCE_SHAPE], (16, 16, 12))


def test_withdrawals_outlive_a_damaged_manifest(tmp_path):
    study = Study(tmp_path).add(range(3))
    manifest = remove(study.convert(), subjects="sub-001").path / "manifest.json"
    manifest.write_bytes(manifest.read_bytes()[:-20])
    with pytest.raises(FormatError, match="--overwrite"):
        study.convert(update=True)
    assert list(by_key(study.convert(overwrite=True))) == ["sub-000_v1", "sub-002_v1"]


def test_a_dataset_of_several_folders_keeps_the_withdrawals_of_each(tmp_path):
    from shardloader.datasets.shard_dataset import ShardDataset

    folders = []
    for site in "ab":
        samples = [{"key": f"{site}{number}", "x": np.arange(3)} for number in range(3)]
        folders.append(remove(convert(samples, tmp_path / site), keys=f"{site}0"))
    copy = convert(ShardDataset(folders), tmp_path / "copy")
    first, second = (folder.source["withdrawn"] for folder in folders)
    assert copy.source["withdrawn"] == sorted(first + second)
