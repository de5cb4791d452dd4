"""What holds for every format."""

import pickle
import subprocess
import sys

import h5py
import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image

from shardloader import SourceError
from shardloader.sources.formats import read, read_header
from tests.sources.formats import scanner
from tests.sources.formats.reading import (
    LIMIT,
    found_in,
    header_refusal,
    load,
    only_item,
    refusal,
)

NOISE = np.random.default_rng(0).integers(0, 256, (48, 40, 3), dtype=np.uint8)


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("scan", data=NOISE, compression="gzip")


def write_itk(path, compress=False):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(NOISE), str(path), compress)


WRITERS = {
    "plain.nii": lambda path: nibabel.save(nibabel.Nifti1Image(NOISE, np.eye(4)), path),
    "packed.nii.gz": lambda path: nibabel.save(nibabel.Nifti1Image(NOISE, np.eye(4)), path),
    "second.nii": lambda path: nibabel.save(nibabel.Nifti2Image(NOISE, np.eye(4)), path),
    "plain.mgh": lambda path: nibabel.save(nibabel.MGHImage(NOISE, np.eye(4)), path),
    "packed.mgz": lambda path: nibabel.save(nibabel.MGHImage(NOISE, np.eye(4)), path),
    "plain.npy": lambda path: np.save(path, NOISE),
    "packed.npz": lambda path: np.savez_compressed(path, scan=NOISE),
    "packed.h5": write_hdf5,
    "plain.nrrd": lambda path: nrrd.write(str(path), NOISE, {"encoding": "raw"}),
    "packed.nrrd": lambda path: nrrd.write(str(path), NOISE),
    "plain.mha": write_itk,
    "packed.mha": lambda path: write_itk(path, compress=True),
    "plain.dcm": lambda path: scanner.write_slice(path, NOISE, photometric="RGB"),
    "plain.tif": lambda path: tifffile.imwrite(path, NOISE),
    "packed.tif": lambda path: tifffile.imwrite(path, NOISE, compression="zlib"),
    "packed.png": lambda path: Image.fromarray(NOISE).save(path),
    "plain.bmp": lambda path: Image.fromarray(NOISE).save(path),
    "plain.ppm": lambda path: Image.fromarray(NOISE).save(path),
    "exact.jp2": lambda path: Image.fromarray(NOISE).save(path),
    "exact.webp": lambda path: Image.fromarray(NOISE).save(path, lossless=True),
    "lossy.jpg": lambda path: Image.fromarray(NOISE).save(path),
    "lossy.gif": lambda path: Image.fromarray(NOISE).save(path),
}


@pytest.fixture(params=WRITERS)
def path(request, tmp_path):
    path = tmp_path / request.param
    WRITERS[request.param](path)
    return path


def test_every_value_arrives(path):
    image, _ = load(path.parent)
    assert image.size == NOISE.size
    if not path.name.startswith("lossy"):
        np.testing.assert_array_equal(np.sort(image, None), np.sort(NOISE, None))


@pytest.mark.parametrize("name", ["scan", "scan.001", "scan.png", "SCAN.NII"])
def test_content_counts_for_more_than_the_extension(path, name):
    expected, _ = load(path.parent)
    path.rename(path.with_name(name))
    np.testing.assert_array_equal(load(path.parent)[0], expected)


@pytest.mark.parametrize("kept", [0, 0.001, 0.02, 0.5, 0.9])
def test_a_truncated_file_is_refused_by_name_and_in_silence(path, kept, capfd, recwarn):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * kept)])
    message = refusal(path.parent)
    assert path.name in message
    assert "empty" in message if not kept else "truncated" in message or "damaged" in message
    assert capfd.readouterr() == ("", "")
    assert not recwarn


@pytest.mark.parametrize("name", [name for name in WRITERS if name.startswith("packed")])
def test_a_flipped_byte_in_compressed_data_is_noticed(tmp_path, name):
    WRITERS[name](tmp_path / name)
    data = bytearray((tmp_path / name).read_bytes())
    data[-1000] ^= 0x10
    (tmp_path / name).write_bytes(data)
    assert name in refusal(tmp_path)


def test_a_sample_over_the_limit_is_refused_from_its_header(path):
    assert "more than the limit of 1.0 kB" in header_refusal(path.parent, limit=1000)


def test_damage_to_a_header_never_escapes_as_another_error(path, capfd):
    data, rng = path.read_bytes(), np.random.default_rng(1)
    for _ in range(25):
        damaged = bytearray(data)
        damaged[rng.integers(400)] = rng.integers(256)
        path.write_bytes(damaged)
        for item in found_in(path.parent).items:
            try:
                header, arrays = read_header(item, LIMIT // 64), read(item)
            except SourceError as error:
                assert str(path.parent) in str(error)
            else:
                described = [(info.shape, info.dtype) for info in header.arrays.values()]
                assert [(array.shape, array.dtype) for array in arrays.values()] == described
    assert capfd.readouterr() == ("", "")


def test_an_item_can_travel_to_another_process(path):
    item = only_item(path.parent)
    assert pickle.loads(pickle.dumps(item)) == item


def test_no_decoder_is_imported_before_it_is_needed():
    heavy = "{'torch', 'nibabel', 'pydicom', 'PIL', 'h5py', 'nrrd', 'tifffile', 'scipy'}"
    code = f"import sys, shardloader.sources.formats; print(sys.modules.keys() & {heavy})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("plain.dcm", "pydicom", "dicom"), ("plain.nrrd", "nrrd", "nrrd")]
)
def test_a_missing_extra_is_named_with_its_command(tmp_path, monkeypatch, name, module, extra):
    WRITERS[name](tmp_path / name)
    monkeypatch.setitem(sys.modules, module, None)
    assert f"the {extra} extra, run: pip install" in refusal(tmp_path)
