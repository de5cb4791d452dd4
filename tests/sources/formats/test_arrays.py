import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.sources.formats.reading import header_refusal, load, load_all

ARRAY = np.arange(24).reshape(2, 3, 4)


def write_npz(folder, arrays):
    np.savez(folder / "a.npz", **arrays)


def write_hdf5(folder, arrays):
    with h5py.File(folder / "a.h5", "w") as file:
        file.update(arrays)


@pytest.mark.parametrize("dtype", [">i4", "<f2", "?", ">c8", "u8"])
@pytest.mark.parametrize(
    "write", [write_npz, write_hdf5, lambda folder, arrays: np.save(folder / "a", arrays["scan"])]
)
def test_a_lone_array_is_the_image_and_keeps_its_shape(tmp_path, write, dtype):
    array = np.asfortranarray(ARRAY.astype(dtype))
    write(tmp_path, {"scan": array})
    image, header = load(tmp_path)
    assert_array_equal(image, array)
    assert (header.kind, header.affine, image.dtype.name) == ("array", None, array.dtype.name)


@pytest.mark.parametrize("write", [write_npz, write_hdf5])
def test_several_arrays_give_a_field_each_and_text_is_left_out_aloud(tmp_path, write):
    write(tmp_path, {"volumes/raw": ARRAY, "age": np.float32(3), "note": np.bytes_("hello")})
    arrays, header = load_all(tmp_path)
    assert {name: a.shape for name, a in arrays.items()} == {"age": (), "volumes_raw": (2, 3, 4)}
    assert "'note'" in header.warnings[0]


@pytest.mark.parametrize("write", [write_npz, write_hdf5])
def test_names_that_would_collide_are_refused(tmp_path, write):
    write(tmp_path, {"a/b": ARRAY, "a_b": ARRAY})
    assert "both be the field 'a_b'" in header_refusal(tmp_path)


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_pickles_are_refused(tmp_path, save):
    save(tmp_path / "a", np.array({"image": ARRAY}))
    assert "pickled" in header_refusal(tmp_path)


def test_a_pickle_beside_an_array_is_left_unloaded(tmp_path):
    write_npz(tmp_path, {"scan": ARRAY, "meta": np.array({"age": 3})})
    assert "meta (pickled)" in load(tmp_path)[1].warnings[0]


def test_an_npy_header_that_claims_terabytes_is_refused(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    assert "can hold only" in header_refusal(tmp_path, limit=2**60)


@pytest.mark.parametrize("how", ["link", "storage", "virtual"])
def test_hdf5_never_reads_other_files(tmp_path, how):
    write_hdf5(tmp_path, {"scan": ARRAY})
    other, folder = str(tmp_path / "a.h5"), tmp_path / "scans"
    folder.mkdir()
    with h5py.File(folder / "b.h5", "w") as file:
        file["own"] = ARRAY
        if how == "link":
            file["far"] = h5py.ExternalLink(other, "scan")
        elif how == "storage":
            file.create_dataset("far", (8,), "u1", external=[(other, 0, 8)])
        else:
            layout = h5py.VirtualLayout(ARRAY.shape, ARRAY.dtype)
            layout[:] = h5py.VirtualSource(other, "scan", ARRAY.shape)
            file.create_virtual_dataset("far", layout)
    assert "self-contained" in header_refusal(folder)


def test_hdf5_link_loops_end(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["group/scan"] = ARRAY
        file["group/hard"] = file["/"]
        file["soft"] = h5py.SoftLink("/group")
    assert_array_equal(load(tmp_path)[0], ARRAY)
