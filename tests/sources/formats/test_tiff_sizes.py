"""A TIFF stack's affine holds the voxel size that its metadata state, in millimetres."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from tests.sources.formats.reading import load

STACK = np.arange(210, dtype=np.uint16).reshape(5, 6, 7)
MICRONS = {"PhysicalSizeZ": 2, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.25}
AFFINE = np.diag([0.002, 0.0005, 0.00025, 1])


def ome(axes="ZYX", **changes):
    stated = {name: value for name, value in (MICRONS | changes).items() if value is not None}
    return {"ome": True, "metadata": {"axes": axes, **stated}}


def imagej(axes="ZYX", resolution=(4, 2), **metadata):
    return {"imagej": True, "resolution": resolution, "metadata": {"axes": axes, **metadata}}


@pytest.mark.parametrize(
    "options",
    [
        ome(),
        ome(PhysicalSizeZ=0.002, PhysicalSizeZUnit="mm", PhysicalSizeYUnit="\u00b5m"),
        ome(PhysicalSizeX=250, PhysicalSizeXUnit="nm"),
        imagej(spacing=2, unit="micron"),
        imagej(spacing=-2, unit="\\u00B5m"),
        imagej(spacing=2000, unit="um", zunit="nm"),
        imagej(resolution=(40000, 20000), spacing=2, unit="um") | {"resolutionunit": 3},
    ],
)
def test_the_stated_voxel_size_becomes_the_affine(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", STACK, **options)
    image, header = load(tmp_path)
    assert_array_equal(image, STACK[None])
    assert_allclose(header.affine, AFFINE)
    assert "0.002 x 0.0005 x 0.00025 mm apart" in header.warnings[0]


def test_depth_is_found_among_channels_and_times(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((2, 5, 3, 6, 7), np.uint8), **ome("TZCYX"))
    image, header = load(tmp_path)
    assert image.shape == (6, 5, 6, 7)
    assert_allclose(header.affine, AFFINE)


def test_one_file_of_an_ome_set_keeps_its_voxel_size(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", STACK, **ome())
    link = '<TiffData><UUID FileName="b.tif">urn:uuid:b</UUID></TiffData></Pixels>'
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace("</Pixels>", link))
    assert_allclose(load(tmp_path)[1].affine, AFFINE)


def test_imagej_leaves_out_a_spacing_of_one_micrometre(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STACK, **imagej(unit="um"))
    assert_allclose(np.diag(load(tmp_path)[1].affine), [0.001, 0.0005, 0.00025, 1])


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (ome(PhysicalSizeZ=None), "? x 0.5 um x 0.25 um"),
        *((ome(PhysicalSizeZ=bad), f"size {bad} um x") for bad in (0, "NaN", "INF", "thin")),
        (ome(PhysicalSizeZUnit="pixel"), "2 pixel x"),
        (imagej(unit="cm"), "? x 0.5 cm x 0.25 cm"),
        (imagej(spacing=2), "2 pixel x"),
        (ome(**dict.fromkeys(MICRONS)), "without geometry"),
        (ome("TYX"), "without geometry"),
        (imagej("TYX", spacing=2, unit="um"), "without geometry"),
        (imagej(), "without geometry"),
    ],
)
def test_a_stack_without_three_lengths_has_the_identity(tmp_path, options, said):
    tifffile.imwrite(tmp_path / "a.tif", STACK, **options)
    _, header = load(tmp_path)
    assert_array_equal(header.affine, np.eye(4))
    assert said in header.warnings[0]


def test_a_single_plane_stays_a_picture(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STACK[:1], **ome())
    _, header = load(tmp_path)
    assert (header.kind, header.affine, header.warnings) == ("picture", None, ())
