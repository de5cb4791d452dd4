import gzip

import nibabel
import numpy as np
import pytest

from tests.sources.formats import scanner
from tests.sources.formats.reading import found_in, refusal


def write_volume(path, kind=nibabel.Nifti1Image):
    nibabel.save(kind(np.ones((2, 3, 4), np.uint8), np.eye(4)), path)


def test_a_name_is_the_path_under_the_root_without_its_extension(tmp_path):
    folder = tmp_path / "site a" / "é"
    folder.mkdir(parents=True)
    for name in ("W39_1998.09.19.nii.gz", "b.NII", "c.nii"):
        write_volume(folder / name)
    (folder / "c.nii").rename(folder / "c.001")
    names = [item.name for item in found_in(folder, tmp_path).items]
    assert names == ["site a/é/W39_1998.09.19", "site a/é/b", "site a/é/c.001"]


def test_other_files_are_ignored_with_a_reason(tmp_path):
    write_volume(tmp_path / "scan.nii")
    (tmp_path / "scan.nii").rename(tmp_path / "scan.nii.bak")
    (tmp_path / "notes.txt").write_text("BMI and P5 values")
    (tmp_path / "EMPTY").touch()
    (tmp_path / "events.tsv.gz").write_bytes(gzip.compress(b"onset\tduration"))
    (tmp_path / "atlas.mnc").write_bytes(b"\x89HDF\r\n\x1a\n")
    found = found_in(tmp_path)
    assert not found.items and not found.problems
    reasons = {path.name: reason for path, reason in found.ignored}
    assert len(reasons) == 5
    assert "backup" in reasons["scan.nii.bak"] and "MINC" in reasons["atlas.mnc"]


def test_a_pair_is_one_item(tmp_path):
    write_volume(tmp_path / "scan.hdr", nibabel.Nifti1Pair)
    found = found_in(tmp_path)
    assert [item.files for item in found.items] == [(tmp_path / "scan.hdr", tmp_path / "scan.img")]
    assert not found.ignored and not found.problems


@pytest.mark.parametrize(("lost", "kept"), [("scan.img", "scan.hdr"), ("scan.hdr", "scan.img")])
def test_half_a_pair_is_a_problem(tmp_path, lost, kept):
    write_volume(tmp_path / "scan.hdr", nibabel.Nifti1Pair)
    (tmp_path / lost).unlink()
    assert f"{kept} has no " in refusal(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (b"../../.git/annex/objects/ab/cd/MD5E-s1.nii.gz", "git-annex"),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page"),
    ],
)
def test_what_a_failed_download_leaves_is_explained(tmp_path, content, cause):
    (tmp_path / "scan.nii.gz").write_bytes(content)
    assert cause in refusal(tmp_path)


def test_a_gzipped_file_that_cannot_be_read_so_is_a_problem(tmp_path):
    (tmp_path / "scan.npy.gz").write_bytes(gzip.compress(b"\x93NUMPY"))
    assert "Unpack it" in refusal(tmp_path)


def test_an_empty_slice_without_an_extension_is_a_problem(tmp_path):
    scanner.write_slice(tmp_path / "IM1", scanner.plane())
    (tmp_path / "IM2").touch()
    (tmp_path / "LOCKFILE").touch()
    assert [path.name for path, _ in found_in(tmp_path).problems] == ["IM2"]
