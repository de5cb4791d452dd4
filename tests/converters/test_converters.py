import io
import subprocess
import sys
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from shardloader import ShardDataset

CONVERTERS = Path(__file__).parents[2] / "converters"


def run(script, *arguments, cwd):
    command = [sys.executable, CONVERTERS / script, "out", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def write_scan(path, shape, **arrays):
    path.parent.mkdir(exist_ok=True)
    kspace = (np.arange(np.prod(shape)).reshape(shape) * (1 + 2j)).astype(np.complex64)
    with h5py.File(path, "w") as file:
        file.update({"kspace": kspace, "ismrmrd_header": "<xml/>", **arrays})
        file.attrs.update({"acquisition": "CORPD_FBK", "patient_id": "secret"})
    return kspace


@pytest.mark.parametrize("to", ["arrow", "hdf5"])
def test_fastmri_gives_a_sample_for_each_slice(tmp_path, to):
    write_scan(tmp_path / "a/file1.h5", (2, 4, 8, 6), reconstruction_rss=np.zeros((2, 5, 5), "f4"))
    wide = write_scan(
        tmp_path / "a/file2.h5", (3, 2, 8, 7), reconstruction_rss=np.ones((3, 5, 5), "f4")
    )
    write_scan(tmp_path / "b/file3.h5", (1, 8, 6), mask=np.array([0, 1, 1, 0, 0, 1], "f4"))
    done = run("fastmri.py", "train=a", "test=b", "--to", to, "--jobs", "2", cwd=tmp_path)
    assert done.stdout.strip() == "Wrote 6 slices to out", done.stderr

    last = ShardDataset(tmp_path / "out", split="train")[4]
    assert_array_equal(last.pop("kspace"), wide[2])
    assert_array_equal(last.pop("target"), np.ones((1, 5, 5)))
    assert last == {"key": "file2/2", "slice": 2, "acquisition": "CORPD_FBK"}
    held_out = ShardDataset(tmp_path / "out", split="test")[0]
    assert held_out["kspace"].shape == (1, 8, 6) and held_out["sampled"].sum() == 3


def write_tar(path, files):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def test_webdataset_members_are_grouped_by_key_and_decoded(tmp_path):
    for index in range(2):
        picture = io.BytesIO()
        Image.new("L", (9, 5 + index), 50 + index).save(picture, "PNG")
        files = {"png": picture.getvalue(), "cls": b"%d\n" % index, "txt": "café".encode()}
        named = {f"./v1.0/s{index}.{extension}": data for extension, data in files.items()}
        write_tar(tmp_path / f"{index}.tar", {**named, "./v1.0/._s0.png": b"junk"})
    done = run("webdataset_tars.py", "0.tar", "1.tar", "--size", "4", cwd=tmp_path)
    assert done.stdout.strip() == "Wrote 2 samples to out", done.stderr
    sample = ShardDataset(tmp_path / "out")[1]
    assert_array_equal(sample.pop("image"), np.full((3, 4, 4), 51))
    assert sample == {"key": "v1.0/s1", "label": 1, "txt": "café"}


def test_a_broken_webdataset_member_is_named(tmp_path):
    write_tar(tmp_path / "a.tar", {"s0.jpg": b"not a picture"})
    done = run("webdataset_tars.py", "a.tar", cwd=tmp_path)
    assert done.returncode == 1 and "a.tar: s0.jpg" in done.stderr


def test_a_torch_dataset_of_tuples_gets_named_fields(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "def make():\n"
        "    x = torch.arange(12.0).reshape(4, 3)\n"
        "    return torch.utils.data.TensorDataset(x, x.sum(1), torch.arange(4))\n"
    )
    done = run("torch_dataset.py", "mine:make", "--fields", "x", "total", "n", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    sample = ShardDataset(tmp_path / "out")[3]
    assert (sample["x"].tolist(), sample["total"], sample["n"]) == ([9, 10, 11], 30, 3)
