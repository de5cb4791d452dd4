import gzip

import nibabel
import numpy as np
import pytest
import SimpleITK
from numpy.testing import assert_allclose, assert_array_equal

from tests.itk_geometry import itk_affine
from tests.sources.formats.reading import header_refusal, load, refusal

VOLUME = np.arange(60, dtype=np.int16).reshape(3, 4, 5)
AFFINE = np.array([[0, -2, 0, 9], [1.5, 0, 0, -4], [0, 0, 3, 7], [0, 0, 0, 1]])
DIRECTIONS = AFFINE / [1.5, 2, 3, 1]


def nifti_bytes(data=VOLUME, endianness="<", **fields):
    """A NIfTI file with header fields that nibabel's writer would put right."""
    header = nibabel.Nifti1Header(endianness=endianness)
    header.set_data_shape(data.shape)
    header.set_data_dtype(data.dtype)
    header.set_sform(AFFINE, code=1)
    header["pixdim"][1:4] = 1.5, 2, 3
    for name, value in {"vox_offset": 352, **fields}.items():
        header[name] = value
    return header.binaryblock + bytes(4) + data.astype(header.get_data_dtype()).tobytes("F")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (nibabel.Nifti1Image, "a.nii.gz"),
        (nibabel.Nifti2Image, "a.nii"),
        (nibabel.Nifti1Pair, "a.hdr"),
        (nibabel.Nifti2Pair, "a.hdr.gz"),
        (nibabel.AnalyzeImage, "a.hdr"),
        (nibabel.Spm2AnalyzeImage, "a.hdr"),
        (nibabel.MGHImage, "a.mgz"),
    ],
)
@pytest.mark.parametrize("shape", [(3, 4, 5), (3, 2, 5, 2)])
def test_axes_and_affine_are_nibabels(tmp_path, kind, name, shape):
    kind(VOLUME.reshape(shape), AFFINE).to_filename(tmp_path / name)
    image, header = load(tmp_path)
    assert_array_equal(image, np.moveaxis(VOLUME.reshape(*shape[:3], -1), 3, 0))
    assert_allclose(header.affine, nibabel.load(tmp_path / name).affine)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((6, 10), (1, 6, 10, 1)), ((2, 2, 5, 1, 3), (3, 2, 2, 5)), ((3, 4, 5, 1), (1, 3, 4, 5))],
)
def test_any_rank_becomes_channels_and_three_axes(tmp_path, shape, expected):
    (tmp_path / "a.nii").write_bytes(nifti_bytes(VOLUME.reshape(shape)))
    assert_array_equal(np.moveaxis(load(tmp_path)[0], 0, -1).ravel(), VOLUME.ravel())
    assert load(tmp_path)[0].shape == expected


def test_big_endian_scaled_integers_become_native_float32(tmp_path):
    (tmp_path / "a.nii").write_bytes(nifti_bytes(endianness=">", scl_slope=0.1, scl_inter=-3))
    assert_array_equal(
        load(tmp_path)[0][0], nibabel.load(tmp_path / "a.nii").get_fdata().astype("f4")
    )


@pytest.mark.parametrize(("slope", "intercept"), [(0, 5), (np.nan, np.nan), (1, 0), (1, np.nan)])
def test_an_unset_scale_keeps_the_integers(tmp_path, slope, intercept):
    (tmp_path / "a.nii").write_bytes(nifti_bytes(scl_slope=slope, scl_inter=intercept))
    assert_array_equal(load(tmp_path)[0][0], VOLUME, strict=True)


def test_colour_becomes_channels(tmp_path):
    rgb = np.arange(72, dtype=np.uint8).reshape(2, 3, 4, 3)
    packed = rgb.view([(name, "u1") for name in "RGB"])[..., 0]
    (tmp_path / "a.nii").write_bytes(nifti_bytes(packed))
    assert_array_equal(load(tmp_path)[0], np.moveaxis(rgb, 3, 0))


@pytest.mark.parametrize(
    "pack",
    [
        lambda data: gzip.compress(data[:400]) + gzip.compress(data[400:]),
        lambda data: gzip.compress(data) + gzip.compress(b""),
        lambda data: gzip.compress(data[:100]) + gzip.compress(data[100:] + bytes(100)),
        lambda data: gzip.compress(data) + bytes(512),
    ],
    ids=["two members", "empty last member", "last member of the full length", "zero padding"],
)
def test_any_valid_gzip_stream_is_read_whole(tmp_path, pack):
    (tmp_path / "a.nii.gz").write_bytes(pack(nifti_bytes()))
    assert_array_equal(load(tmp_path)[0][0], VOLUME)


def test_a_wrong_gzip_checksum_is_refused(tmp_path):
    packed = gzip.compress(nifti_bytes(np.zeros((30, 30, 30), np.int16)))
    (tmp_path / "a.nii.gz").write_bytes(packed[:-8] + bytes(4) + packed[-4:])
    assert "CRC" in refusal(tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("side", [6, 30000])
def test_a_header_that_claims_more_than_its_file_holds_is_refused(tmp_path, pack, side):
    (tmp_path / "a.nii").write_bytes(pack(nifti_bytes(dim=[3, side, side, side, 1, 1, 1, 1])))
    assert "can hold only" in header_refusal(tmp_path, limit=2**60)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"dim": [3, 3, 0, 5, 1, 1, 1, 1]}, "no voxels"), ({"intent_code": 3006}, "CIFTI")],
)
def test_what_is_not_a_volume_is_refused(tmp_path, fields, cause):
    (tmp_path / "a.nii").write_bytes(nifti_bytes(**fields))
    assert cause in header_refusal(tmp_path)


@pytest.mark.parametrize(
    ("fields", "doubt"),
    [
        ({"sform_code": 0}, "neither sform nor qform"),
        ({"srow_x": [0, 0, 0, 0]}, "singular"),
        ({"srow_x": [np.nan] * 4}, "not finite"),
        ({"qform_code": 1, "pixdim": [-1, 1.5, 2, 3, 1, 1, 1, 1]}, "mirror"),
        ({"qform_code": 1, "sform_code": 4}, "ITK may use the qform"),
        ({"xyzt_units": 3}, "converted to millimetres"),
    ],
)
def test_doubtful_geometry_is_flagged_by_name(tmp_path, fields, doubt):
    (tmp_path / "a.nii").write_bytes(nifti_bytes(**fields))
    _, header = load(tmp_path)
    (warning,) = header.warnings
    assert doubt in warning and "a.nii" in warning
    assert np.isfinite(header.affine).all()


def write_forms(path, sform, sform_code=2, qform=AFFINE, qform_code=0, data=VOLUME):
    """pixdim is that of the qform, even if the qform's code says not to use it."""
    image = nibabel.Nifti1Image(data, None)
    image.header.set_qform(qform, qform_code)
    image.header.set_sform(sform, sform_code)
    image.to_filename(path)


@pytest.mark.parametrize("qform", [AFFINE, np.diag([-1.5, 2, 3, 1])], ids=["alike", "elsewhere"])
@pytest.mark.parametrize("qform_code", [0, 1])
@pytest.mark.parametrize("sform_code", [1, 2])
def test_an_sform_of_bare_directions_is_read_as_in_itk(tmp_path, sform_code, qform_code, qform):
    write_forms(tmp_path / "a.nii", DIRECTIONS, sform_code, qform, qform_code)
    _, header = load(tmp_path)
    assert_allclose(header.affine, itk_affine(tmp_path / "a.nii"), atol=1e-6)
    assert "1 x 1 x 1 in its sform, but of 1.5 x 2 x 3 in pixdim" in header.warnings[0]


@pytest.mark.parametrize(
    ("sform", "code", "pixdim"),
    [(AFFINE, 2, (1, 1, 1)), (AFFINE, 1, (1.5, 2, 6)), (DIRECTIONS, 4, (1.5, 2, 3))],
    ids=["pixdim unset", "two true sizes", "a template"],
)
def test_any_other_sform_wins_over_pixdim_with_a_way_out(tmp_path, sform, code, pixdim):
    write_forms(path := tmp_path / "a.nii", sform, code, np.diag([*pixdim, 1]))
    _, header = load(tmp_path)
    assert_allclose(header.affine, sform)
    assert "save the file again with SimpleITK" in header.warnings[0]
    SimpleITK.WriteImage(SimpleITK.ReadImage(path), path)
    _, header = load(tmp_path)
    assert_allclose(nibabel.affines.voxel_sizes(header.affine), pixdim)
    assert not header.warnings


def test_the_thickness_of_a_lone_slice_contradicts_nothing(tmp_path):
    write_forms(tmp_path / "a.nii", DIRECTIONS, qform=np.diag([1, 1, 5, 1]), data=VOLUME[..., :1])
    _, header = load(tmp_path)
    assert_allclose(header.affine, DIRECTIONS)
    assert not header.warnings


def test_repairable_headers_are_read_in_silence(tmp_path, capfd):
    (tmp_path / "a.nii").write_bytes(nifti_bytes(vox_offset=0, pixdim=[0, -1, 0, 1, 1, 1, 1, 1]))
    assert_array_equal(load(tmp_path)[0][0], VOLUME)
    assert capfd.readouterr().err == ""
