import nrrd
import numpy as np
import pytest
import SimpleITK
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from tests.sources.formats.reading import found_in, header_refusal, load

VOLUME = np.arange(60, dtype=np.int16).reshape(3, 4, 5)
DETACHED = {
    "a.nhdr": "NRRD0004\ntype: short\ndimension: 3\nsizes: 3 4 5\nendian: big\nencoding: raw\n"
    "data file: {}\n",
    "a.mhd": "NDims = 3\nDimSize = 3 4 5\nElementType = MET_SHORT\nElementByteOrderMSB = True\n"
    "ElementDataFile = {}\n",
}


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd"])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(("rank", "channels"), [(2, 1), (2, 3), (3, 1), (3, 2), (4, 1)])
def test_each_voxel_lies_where_itk_puts_it(tmp_path, name, compress, rank, channels):
    shape = (2, 3, 4, 5)[-rank:] + ((channels,) if channels > 1 else ())
    array = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    source = SimpleITK.GetImageFromArray(array, isVector=channels > 1)
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_euler("zx", [30, 20 * (rank > 2)], degrees=True).as_matrix()
    source.SetDirection(turn[:rank, :rank].ravel())
    source.SetSpacing((0.5, 2, 3, 1)[:rank])
    source.SetOrigin((7, -8, 9, 0)[:rank])
    SimpleITK.WriteImage(source, str(tmp_path / name), compress)

    image, header = load(tmp_path)
    index = (4, 2, 1, 1)[:rank]
    voxel = (*index, 0)[:3]
    values = image[(slice(None), *voxel)]
    assert_array_equal(values[1] if rank == 4 else values, source.GetPixel(index))
    lps = (*source.TransformIndexToPhysicalPoint(index), 0)[:3]
    assert_allclose(header.affine @ [*voxel, 1], [-lps[0], -lps[1], lps[2], 1], atol=1e-4)
    assert not header.warnings and not found_in(tmp_path).ignored


@pytest.mark.parametrize(
    ("space", "signs"),
    [("RAS", [1, 1, 1]), ("left-anterior-superior", [-1, 1, 1]), ("LPS", [-1, -1, 1])],
)
def test_nrrd_spaces_and_units_become_ras_millimetres(tmp_path, space, signs):
    header = {"space": space, "space directions": np.diag([1, 2, 3]), "space units": ["cm"] * 3}
    nrrd.write(str(tmp_path / "a.nrrd"), VOLUME, {**header, "space origin": [1, 1, 1]})
    affine = load(tmp_path)[1].affine
    assert_allclose(affine @ [1, 1, 1, 1], [*np.multiply(signs, [20, 30, 40]), 1])


def test_a_nrrd_list_axis_becomes_channels_wherever_it_is(tmp_path):
    array = VOLUME.reshape(3, 2, 2, 5)
    directions = np.array([[1, 0, 0], [np.nan] * 3, [0, 2, 0], [0, 0, 3]])
    nrrd.write(str(tmp_path / "a.nrrd"), array, {"space": "RAS", "space directions": directions})
    image, header = load(tmp_path)
    assert_array_equal(image, array.swapaxes(0, 1))
    assert_array_equal(header.affine, np.diag([1, 2, 3, 1]))


def test_nrrd_without_geometry_keeps_its_spacing_and_warns(tmp_path):
    nrrd.write(str(tmp_path / "a.nrrd"), VOLUME, {"spacings": [1, 2, 3]})
    _, header = load(tmp_path)
    assert_array_equal(header.affine, np.diag([1, 2, 3, 1]))
    assert "no position" in header.warnings[0]


@pytest.mark.parametrize("name", DETACHED)
def test_detached_data_belong_to_their_header(tmp_path, name):
    (tmp_path / name).write_text(DETACHED[name].format("the voxels.img"))
    (tmp_path / "the voxels.img").write_bytes(VOLUME.astype(">i2").tobytes("F"))
    assert_array_equal(load(tmp_path)[0][0], VOLUME)
    assert found_in(tmp_path).items[0].files[1].name == "the voxels.img"


@pytest.mark.parametrize("name", DETACHED)
@pytest.mark.parametrize("target", ["../other.raw", "{absolute}", "gone.raw"])
def test_detached_data_elsewhere_are_refused(tmp_path, name, target):
    (tmp_path / "other.raw").write_bytes(VOLUME.tobytes())
    folder = tmp_path / "scans"
    folder.mkdir()
    target = target.format(absolute=tmp_path / "other.raw")
    (folder / name).write_text(DETACHED[name].format(target))
    assert ("missing" if target == "gone.raw" else "outside") in header_refusal(folder)


@pytest.mark.parametrize("listing", ["LIST\nz0\nz1\nz2\nz3\nz4", "z%d 0 4 1"])
def test_metaimage_slices_in_separate_files_are_stacked(tmp_path, listing):
    (tmp_path / "a.mhd").write_text(DETACHED["a.mhd"].format(listing))
    for z in range(5):
        (tmp_path / f"z{z}").write_bytes(VOLUME[..., z].astype(">i2").tobytes("F"))
    assert_array_equal(load(tmp_path)[0][0], VOLUME)


def test_metaimage_data_of_a_wider_type_than_declared_are_refused(tmp_path):
    (tmp_path / "a.mhd").write_text(DETACHED["a.mhd"].format("a.raw"))
    (tmp_path / "a.raw").write_bytes(VOLUME.astype(np.float32).tobytes())
    assert "a.raw holds 240" in header_refusal(tmp_path)


@pytest.mark.parametrize(("unit", "step"), [("mm", 25), ("micrometer", 0.025), ("pixel", 25)])
def test_nrrd_units_are_converted_or_doubted(tmp_path, unit, step):
    fields = {"space": "RAS", "space directions": 25 * np.eye(3), "space units": [unit] * 3}
    nrrd.write(str(tmp_path / "a.nrrd"), VOLUME, fields)
    header = load(tmp_path)[1]
    assert_allclose(np.diag(header.affine)[:3], step)
    assert bool(header.warnings) == (unit == "pixel")


@pytest.mark.parametrize(
    ("unit", "encoding", "step"),
    [
        ("\u00b5m", "utf-8", 0.025),
        ("\u03bcm", "utf-8", 0.025),
        ("\u00b5m", "cp1252", 0.025),
        ("\u00c5", "utf-8", 25),
    ],
)
def test_nrrd_units_keep_their_letters_that_are_not_ascii(tmp_path, unit, encoding, step):
    path = tmp_path / "a.nrrd"
    fields = {"space": "RAS", "space directions": 25 * np.eye(3), "space units": ["unit"] * 3}
    nrrd.write(str(path), VOLUME, fields)
    path.write_bytes(path.read_bytes().replace(b'"unit"', f'"{unit}"'.encode(encoding)))
    header = load(tmp_path)[1]
    assert_allclose(np.diag(header.affine)[:3], step)
    assert bool(header.warnings) == (step == 25)


@pytest.mark.parametrize("name", DETACHED)
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_header_may_name_its_data_with_accents(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(DETACHED[name].format("Zoë.raw").encode(encoding))
    (tmp_path / "Zoë.raw").write_bytes(VOLUME.astype(">i2").tobytes("F"))
    assert_array_equal(load(tmp_path)[0][0], VOLUME)
