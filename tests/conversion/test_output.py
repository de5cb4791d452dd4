import errno
import importlib
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from shardloader import FormatError, ShardLoaderError, SourceError, convert
from shardloader.cli.main import main
from shardloader.conversion.plan.hashes import transform_digest
from shardloader.conversion.write import folder
from tests.conversion.trees import (
    AFFINE,
    by_key,
    contents,
    corrupt,
    file_names,
    identities,
    save,
    shard_file,
    tree,
    voxels,
    without_spawning,  # noqa: F401
)

LARGE = (30, 30, 30)


@pytest.fixture
def root(tmp_path):
    return tree(tmp_path / "source", "a b c", LARGE)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def unfinished(root, out):
    """Shards for a and c are there; b has been repaired since it failed."""
    corrupt(root / "b.nii.gz")
    with pytest.raises(SourceError):
        convert(root, out, shard_size=1)
    tree(root, "b", LARGE)
    return identities(out)


def test_an_unchanged_output_is_left_untouched(root, out):
    convert(root, out)
    before = identities(out), out.stat().st_mtime_ns
    assert convert(root, out, jobs=1).status == "unchanged"
    assert (identities(out), out.stat().st_mtime_ns) == before


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (lambda root, out: tree(root, "d"), {}, "source has changed"),
        (lambda root, out: (root / "a.nii.gz").unlink(), {}, "source has changed"),
        (lambda root, out: os.utime(root / "a.nii.gz", (1, 1)), {}, "source has changed"),
        (
            lambda root, out: (root / "labels.csv").write_text("id,label\na,x\nb,x\nc,y"),
            {},
            "source",
        ),
        (
            lambda root, out: shard_file(out).unlink(),
            {},
            r"shard-00000-\w+.arrow is missing",
        ),
        (lambda root, out: None, {"to": "hdf5"}, "to was arrow and is now hdf5"),
    ],
)
def test_changes_are_noticed_and_need_overwrite(root, out, tmp_path, change, options, reason):
    convert(root, out)
    change(root, out)
    with pytest.raises(ShardLoaderError, match=f"{reason}.*--overwrite"):
        convert(root, out, **options)
    convert(root, out, overwrite=True, **options)
    assert contents(out) == contents(convert(root, tmp_path / "fresh", **options).path)


def test_overwrite_removes_the_old_shards_and_nothing_else(root, out):
    convert(root, out, shard_size=1)
    (out / "notes.txt").write_text("mine")
    (out / "shard-00000.h5").write_text("mine")
    convert(root, out, "hdf5", overwrite=True)
    assert file_names(out) == [
        "manifest.json",
        "notes.txt",
        *["shard-00000.h5"] * 2,
        "table.feather",
    ]
    assert (out / "shard-00000.h5").read_text() == "mine"


def test_a_failed_overwrite_leaves_the_old_output_as_it_was(root, out):
    before = contents(convert(root, out).path)
    corrupt(root / "c.nii.gz")
    with pytest.raises(SourceError):
        convert(root, out, overwrite=True, shard_size=1)
    assert contents(out) == before


def test_a_damaged_manifest_can_be_overwritten(root, out):
    manifest = convert(root, out).path / "manifest.json"
    manifest.write_bytes(manifest.read_bytes()[:100])
    with pytest.raises(FormatError, match="--overwrite"):
        convert(root, out)
    assert convert(root, out, overwrite=True).samples == 3


@pytest.mark.parametrize("name", ["thesis.txt", "manifest.json"])
def test_a_folder_that_is_not_ours_is_never_touched(root, out, name):
    out.mkdir()
    (out / name).write_text("{}")
    with pytest.raises(ShardLoaderError, match="not a shard folder"):
        convert(root, out, overwrite=True)
    assert contents(out) == {name: b"{}"}


def test_the_output_cannot_be_or_hold_the_source(root):
    for output in (root, root.parent):
        with pytest.raises(ValueError, match="holds the source"):
            convert(root, output, overwrite=True)


def test_after_a_repair_only_the_missing_shard_is_written(root, out, tmp_path, unfinished):
    with pytest.raises(FormatError, match="unfinished"):
        by_key(out)
    convert(root, out, shard_size=1)
    assert len(unfinished) == 2
    assert identities(out).items() > unfinished.items()
    assert contents(out) == contents(convert(root, tmp_path / "fresh", shard_size=1).path)


def test_resuming_redoes_shards_whose_source_or_file_has_changed(root, out, tmp_path, unfinished):
    save(root / "a.nii.gz", voxels("new", LARGE))
    shard_file(out, 2).write_bytes(b"cut")
    convert(root, out, shard_size=1)
    assert contents(out) == contents(convert(root, tmp_path / "fresh", shard_size=1).path)


def test_other_settings_cannot_continue_an_unfinished_conversion(root, out, unfinished):
    with pytest.raises(ShardLoaderError, match="dtype was unset and is now float32"):
        convert(root, out, shard_size=1, dtype="float32")
    assert identities(out) == unfinished
    convert(root, out, "hdf5", overwrite=True)
    assert file_names(out) == ["manifest.json", "shard-00000.h5", "table.feather"]


def test_free_space_is_checked_before_writing(root, out, monkeypatch):
    usage = shutil.disk_usage(root)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    with pytest.raises(ShardLoaderError, match=r"need 162\.\d kB, but .* only 1\.0 kB"):
        convert(root, out)
    assert not out.exists()


def test_a_transforms_fingerprint_follows_its_code_and_its_values():
    def scaling(factor):
        return lambda sample: sample * factor

    class Shift:
        def __init__(self, amount):
            self.amount = amount

        def __call__(self, sample):
            return sample + self.amount

    transforms = [
        None,
        scaling(1),
        scaling(2),
        lambda s: s + 1,
        lambda s: s + 2,
        Shift(1),
        Shift(2),
    ]
    digests = [transform_digest(transform) for transform in transforms]
    assert len(set(digests) - {None}) == len(transforms)
    assert transform_digest(scaling(2)) == digests[2]
    unpicklable = (letter for letter in "abc")
    assert transform_digest(lambda sample: next(unpicklable)) is None


@pytest.mark.parametrize(
    "body",
    [
        "import helpers.prep\ndef transform(s): return helpers.prep.scale(s)",
        "def transform(s):\n    from helpers import prep\n    return prep.scale(s)",
        "from helpers.prep import Steps\ndef transform(s): return Steps.scale(s)",
    ],
)
def test_a_transforms_fingerprint_follows_the_users_modules(tmp_path, monkeypatch, body):
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers/prep.py").write_text(
        "import threading\nfrom .deep import scale\nLOCK = threading.Lock()\n"
        "class Steps:\n    scale = staticmethod(scale)"
    )
    (tmp_path / "my_script.py").write_text(body)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def fingerprint(factor):
        (tmp_path / "helpers/deep.py").write_text(f"def scale(s): return s * {factor}")
        importlib.invalidate_caches()
        try:
            return transform_digest(importlib.import_module("my_script").transform)
        finally:
            for name in ("my_script", "helpers", "helpers.prep", "helpers.deep"):
                sys.modules.pop(name, None)

    assert None is not fingerprint(1) == fingerprint(1) != fingerprint(1000)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a forked worker and POSIX's ctime")
def test_a_source_that_is_replaced_meanwhile_is_refused(root, out):
    def meanwhile(sample):
        if sample["key"] == "a":
            save(root / "b.nii.gz", voxels("new", LARGE), AFFINE * [3, 3, 3, 1])
        return sample

    with pytest.raises(SourceError, match=r"b\.nii\.gz changed while it was being converted"):
        convert(root, out, transform=meanwhile, jobs=1)


def test_a_file_system_without_locks_is_named_as_the_cause(root, out, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with pytest.raises(ShardLoaderError, match="has no locks"):
        convert(root, out)


def test_a_conversion_that_waited_for_another_finds_its_work_done(root, out, monkeypatch):
    locked = folder.locked

    def after_another(path):
        monkeypatch.undo()
        convert(root, out)
        return locked(path)

    monkeypatch.setattr(folder, "locked", after_another)
    assert convert(root, out).status == "unchanged"
    assert file_names(out) == ["manifest.json", "shard-00000.arrow", "table.feather"]


def test_the_lock_passes_between_rivals_and_is_never_held_twice(out):
    inside = []

    def contend(_):
        for _ in range(15):
            try:
                with folder.locked(out):
                    inside.append(True)
                    (out / ".conversion/draft").write_text("mine")
                    assert inside == [True]
                    inside.pop()
            except ShardLoaderError as error:
                assert "Another conversion" in str(error)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(contend, range(3)))


def test_following_the_advice_of_verify_mends_a_shard(root, out):
    before = contents(convert(root, out).path)
    corrupt(shard_file(out))
    assert "--overwrite" in CliRunner().invoke(main, ["verify", str(out)]).output
    convert(root, out, overwrite=True)
    assert contents(out) == before


def test_a_task_that_outlives_its_conversion_stops_and_leaves_nothing(out):
    read = []

    def end_the_conversion(sample):
        for claim in out.glob(".conversion/claim-*"):
            claim.unlink()
            read.clear()
        read.append(sample)
        return sample

    with pytest.raises(ShardLoaderError, match="is gone"):
        convert([{"x": 1}] * 10, out, transform=end_the_conversion)
    assert (len(read), out.exists()) == (1, False)
