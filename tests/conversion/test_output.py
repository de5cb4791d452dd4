import os
import shutil
from pathlib import Path

import pytest

from shardloader import FormatError, ShardLoaderError, SourceError, convert
from shardloader.conversion.plan.fingerprints import transform_digest
from tests.conversion.trees import (
    by_key,
    contents,
    corrupt,
    identities,
    save,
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
            lambda root, out: (out / "shard-00000.arrow").unlink(),
            {},
            "shard-00000.arrow is missing",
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
    (out / "mine.arrow").write_text("mine")
    convert(root, out, "hdf5", overwrite=True)
    assert sorted(contents(out)) == ["manifest.json", "mine.arrow", "notes.txt", "shard-00000.h5"]


def test_overwrite_never_replaces_a_strangers_file_of_the_same_name(root, out):
    convert(root, out)
    (out / "shard-00000.h5").write_text("mine")
    with pytest.raises(ShardLoaderError, match="Move it away"):
        convert(root, out, "hdf5", overwrite=True)
    assert (out / "shard-00000.h5").read_text() == "mine"


def test_a_failed_overwrite_leaves_the_old_output_as_it_was(root, out):
    before = contents(convert(root, out).path)
    corrupt(root / "c.nii.gz")
    with pytest.raises(SourceError):
        convert(root, out, overwrite=True, shard_size=1)
    assert contents(out) == before


@pytest.mark.parametrize("moves", range(4))
def test_an_overwrite_cut_short_while_swapping_is_completed(
    root, out, tmp_path, monkeypatch, moves
):
    convert(root, out, "hdf5")
    replace, budget = Path.replace, iter(range(moves))

    def interrupted(path, target):
        if out in (path.parent, Path(target).parent) and next(budget, None) is None:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupted)
        with pytest.raises(KeyboardInterrupt):
            convert(root, out, overwrite=True, shard_size=1)
    convert(root, out, shard_size=1)
    assert contents(out) == contents(convert(root, tmp_path / "fresh", shard_size=1).path)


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
    (out / "shard-00002.arrow").write_bytes(b"cut")
    convert(root, out, shard_size=1)
    assert contents(out) == contents(convert(root, tmp_path / "fresh", shard_size=1).path)


def test_other_settings_cannot_continue_an_unfinished_conversion(root, out, unfinished):
    with pytest.raises(ShardLoaderError, match="dtype was unset and is now float32"):
        convert(root, out, shard_size=1, dtype="float32")
    assert identities(out) == unfinished
    convert(root, out, "hdf5", overwrite=True)
    assert sorted(contents(out)) == ["manifest.json", "shard-00000.h5"]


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
